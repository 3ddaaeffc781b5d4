"""Dense retrieval: an encoder and a FAISS index."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import faiss
import numpy as np

from raypipe.config.search import DenseConfig
from raypipe.services.retrieval.base import Shard
from raypipe.services.retrieval.building import PASSAGES
from raypipe.services.retrieval.manifest import MANIFEST, read_manifest
from raypipe.services.retrieval.passages import Passages
from raypipe.services.retrieval.pooling import PLAIN, first_pooling, read_pooling
from raypipe.services.retrieval.vectors import open_vectors, spread_over_gpus, write_vectors
from raypipe.util.errors import InputError

if TYPE_CHECKING:
    from raypipe.services.retrieval.encoder import Encoder

VECTORS = "vectors.faiss"
_PROBED_PASSAGES = 8


class DenseRanker:
    """A `Ranker` that searches embeddings with FAISS.

    With GPUs, it encodes in fp16 and shards the vectors over them. The stored index is the same.
    """

    def __init__(self, config: DenseConfig) -> None:
        self._config = config
        self._pooling: str | None = None  # that of the loaded index

    @cached_property
    def encoder(self) -> "Encoder":
        """Load the encoder on first use, since assembling the shards does not need it."""
        import torch

        from raypipe.services.retrieval.encoder import Encoder

        if self._config.gpus and not torch.cuda.is_available():
            raise InputError(f"retriever.gpus is {self._config.gpus}, but there is no GPU. Set it to 0.")
        name = self._config.encoder
        pooling = self._pooling or (first_pooling(name) if self._config.version == 1 else None)
        return Encoder(name, "cuda" if self._config.gpus else "cpu", pooling)

    def encode(self, texts: Sequence[str]) -> Shard:
        return {"vectors": self.encoder.encode(texts, self._config.passage_prefix)}

    def assemble(self, shards: Sequence[Path], passages: int, folder: Path) -> None:
        def blocks() -> Iterator[np.ndarray]:
            for path in shards:
                with np.load(path) as shard:
                    yield shard["vectors"]

        write_vectors(self._config.structure or "flat", blocks, passages, folder / VECTORS)

    def load(self, folder: Path) -> None:
        gpus = self._config.gpus
        if gpus and (seen := faiss.get_num_gpus()) < gpus:
            raise InputError(
                f"retriever.gpus is {gpus}, but FAISS sees {seen}. "
                "Swap faiss-cpu for faiss-gpu, as `make setup-gpu` does, or set retriever.gpus=0."
            )
        self._mapped = open_vectors(folder / VECTORS, self._config.effort)
        if gpus and not isinstance(self._mapped, faiss.IndexFlat):
            raise InputError(
                f"{folder} is no flat index, and only that is searched on GPUs. Set retriever.gpus=0."
            )
        self._index = spread_over_gpus(self._mapped, gpus) if gpus else self._mapped
        if (folder / MANIFEST).exists():
            self._pooling = pooling_of(folder, self._config)
        self.rank(["a first query, which loads the encoder"], 1)

    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        vectors = self.encoder.encode(queries, self._config.query_prefix)
        scores, rows = self._index.search(vectors, k)
        if self._mapped.metric_type == faiss.METRIC_L2:
            scores = 1 - scores / 2  # For unit vectors, this turns squared distance into cosine similarity.
        # FAISS pads with -1, which as an index would be the last passage.
        return [
            [(int(row), float(score)) for row, score in zip(*found, strict=True) if row >= 0]
            for found in zip(rows, scores, strict=True)
        ]


def pooling_of(folder: Path, config: DenseConfig) -> str:
    """Return the pooling that made an index's vectors: the manifest's, or else the one that fits them best.

    Version 1 and FAISS files from elsewhere do not record it, and it need not be the encoder's own.
    """
    manifest = read_manifest(folder)
    if "pooling" in manifest:
        return manifest["pooling"]
    own = None
    with suppress(InputError):  # Version 1 built with the settings that are now refused.
        own = read_pooling(config.encoder).name
    if own == "mean":
        return own
    candidates = dict.fromkeys([own, *PLAIN] if own and "vectors" in manifest else PLAIN)
    return max(candidates, key=lambda pooling: _fit(folder, config, pooling))


def _fit(folder: Path, config: DenseConfig, pooling: str) -> float:
    """Return how close the first passages, encoded with `pooling`, come to the index's vectors."""
    from raypipe.services.retrieval.encoder import Encoder

    texts, index = Passages(folder / PASSAGES).contents(0, _PROBED_PASSAGES), open_vectors(folder / VECTORS)
    vectors = Encoder(config.encoder, pooling=pooling).encode(texts, config.passage_prefix)
    if vectors.shape[1] != index.d:
        return -np.inf
    if isinstance(index, faiss.IndexFlat | faiss.IndexHNSW):
        return float((vectors * index.reconstruct_n(0, len(texts))).sum())
    scores = index.search(vectors, 1)[0].sum(dtype=float)  # These structures cannot look up a row.
    return -scores if index.metric_type == faiss.METRIC_L2 else scores
