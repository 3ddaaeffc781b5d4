"""Dense retrieval: an e5 encoder and an exact inner-product FAISS index."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from raypipe.errors import InputError
from raypipe.hub import fetch_model

_MAX_TOKENS = 256
_BATCH = 64
_SORTED_TOGETHER = 4096


class Encoder:
    """The mean of the last hidden states, at unit length. On a GPU it computes in fp16."""

    def __init__(self, name: str, device: str = "cpu") -> None:
        folder = fetch_model(name)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        dtype = torch.float32 if device == "cpu" else torch.float16
        self._model: Any = AutoModel.from_pretrained(folder, dtype=dtype).to(device).eval()
        self.width: int = self._model.config.hidden_size

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> np.ndarray:
        vectors = np.empty((len(texts), self.width), dtype=np.float32)
        by_length = np.argsort([len(text) for text in texts])  # So that little is padding.
        for start in range(0, len(texts), _BATCH):
            rows = by_length[start : start + _BATCH]
            inputs = self._tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=_MAX_TOKENS,
                return_tensors="pt",
            ).to(self._model.device)
            states = self._model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]
            vectors[rows] = torch.nn.functional.normalize(states.sum(1), dim=-1).cpu().numpy()
        return vectors


class DenseRanker:
    """With GPUs, the vectors are sharded over them in fp16. The stored index is the same."""

    def __init__(self, encoder: str, gpus: int = 0) -> None:
        if gpus and (seen := faiss.get_num_gpus()) < gpus:
            raise InputError(
                f"retriever.gpus is {gpus}, but FAISS sees {seen}. "
                "Run `make setup-gpu`, which swaps faiss-cpu for faiss-gpu, or set retriever.gpus=0."
            )
        self._encoder, self._gpus = Encoder(encoder, "cuda" if gpus else "cpu"), gpus

    def build(self, texts: Iterable[str], folder: Path) -> None:
        index = faiss.IndexFlatIP(self._encoder.width)
        passages = (f"passage: {text}" for text in texts)
        while chunk := list(itertools.islice(passages, _SORTED_TOGETHER)):
            index.add(self._encoder.encode(chunk))
        faiss.write_index(index, str(folder / "vectors.faiss"))

    def load(self, folder: Path) -> None:
        self._index = faiss.read_index(str(folder / "vectors.faiss"))
        if self._gpus:
            options = faiss.GpuMultipleClonerOptions()
            options.shard = options.useFloat16 = True
            self._index = faiss.index_cpu_to_all_gpus(self._index, options, self._gpus)

    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        scores, rows = self._index.search(self._encoder.encode([f"query: {query}" for query in queries]), k)
        # FAISS pads with -1, which as an index would be the last passage.
        return [
            [(int(row), float(score)) for row, score in zip(*found, strict=True) if row >= 0]
            for found in zip(rows, scores, strict=True)
        ]
