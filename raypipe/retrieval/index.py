"""A corpus and its ranker in one folder, built on first use and kept."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from raypipe import fingerprints
from raypipe.config.recipe import DenseConfig, RetrieverConfig
from raypipe.data.files import read_corpus
from raypipe.data.problem import Passage
from raypipe.formats import check_format
from raypipe.hub import fetch_model
from raypipe.retrieval.base import Ranker

FORMAT = 1
_SCHEMA = pa.schema([("id", pa.string()), ("title", pa.string()), ("text", pa.string())])
_ROWS_A_BATCH = 65_536


@dataclass(frozen=True)
class Hit:
    passage: Passage
    score: float


class Index:
    def __init__(self, folder: Path, ranker: Ranker) -> None:
        check_format(json.loads((folder / "manifest.json").read_text()), FORMAT, f"The index {folder}")
        self._passages = _mapped_passages(folder)
        self._ranker = ranker
        ranker.load(folder)

    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        return [
            [Hit(Passage(**self._passages.slice(row, 1).to_pylist()[0]), score) for row, score in ranking]
            for ranking in self._ranker.rank(queries, k)
        ]


def describe_index(corpus: str, config: RetrieverConfig) -> tuple[str, dict[str, object]]:
    """The name and the manifest of the index for this corpus's content and this ranker."""
    content = fingerprints.of_corpus(corpus)
    manifest: dict[str, object] = {"format": FORMAT, "kind": config.kind, "corpus_sha256": content}
    if isinstance(config, DenseConfig):
        weights = fingerprints.of_model(fetch_model(config.encoder))
        manifest |= {"encoder": config.encoder, "encoder_sha256": weights}
    return f"{config.kind}-{fingerprints.of_value(manifest)}", manifest


def open_index(corpus: str, config: RetrieverConfig, store: Path) -> Index:
    """Built now, if `store` does not hold it."""
    name, manifest = describe_index(corpus, config)
    folder, ranker = store / name, make_ranker(config)
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "manifest.json").is_file():
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted build left.
            build_index(read_corpus(corpus), ranker, folder, manifest)
    return Index(folder, ranker)


def build_index(
    passages: Iterable[Passage], ranker: Ranker, folder: Path, manifest: dict[str, object]
) -> None:
    folder.mkdir()
    rows = map(vars, passages)
    with pa.ipc.new_file(str(folder / "passages.arrow"), _SCHEMA) as writer:
        while batch := list(itertools.islice(rows, _ROWS_A_BATCH)):
            writer.write_batch(pa.RecordBatch.from_pylist(batch, schema=_SCHEMA))
    table = _mapped_passages(folder)
    ranker.build(
        (f"{row['title']}\n{row['text']}" for part in table.to_batches() for row in part.to_pylist()), folder
    )
    (folder / "manifest.partial").write_text(json.dumps(manifest | {"passages": len(table)}, indent=2))
    (folder / "manifest.partial").replace(folder / "manifest.json")


def make_ranker(config: RetrieverConfig) -> Ranker:
    # Imported here, so that a BM25 retriever does not load torch.
    if isinstance(config, DenseConfig):
        from raypipe.retrieval.dense import DenseRanker

        return DenseRanker(config.encoder, config.gpus)
    os.environ["JAX_PLATFORMS"] = "cpu"  # bm25s starts JAX if that is installed, and it would fill a GPU.
    from raypipe.retrieval.bm25 import Bm25Ranker

    return Bm25Ranker()


def _mapped_passages(folder: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(folder / "passages.arrow"))).read_all()
