"""Opening of an index: the folder that the recipe names, or one that is built on first use and kept."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from raypipe.config.search import DenseConfig, IndexConfig
from raypipe.services.retrieval.base import Hit, Ranker
from raypipe.services.retrieval.building import PASSAGES, build_index
from raypipe.services.retrieval.manifest import built_folder, check_built, describe, name_of
from raypipe.services.retrieval.passages import Passages
from raypipe.services.retrieval.queries import check_query
from raypipe.services.retrieval.read_ahead import read_ahead
from raypipe.util.batching import Batcher
from raypipe.util.errors import InputError

BATCH = 64


class Index:
    """A searchable corpus: the passages and the ranker's files in one folder."""

    def __init__(self, folder: Path, ranker: Ranker) -> None:
        try:
            self.passages = Passages(folder / PASSAGES)
            ranker.load(folder)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The index {folder} is damaged: {error}. Remove it, and build it again."
            ) from None
        self._ranker = ranker
        # One batch at a time, since an index need not be thread-safe.
        self._batcher = Batcher[tuple[str, int], list[Hit]](
            lambda requests: asyncio.to_thread(self._search_each, requests), BATCH
        )

    def search(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
        rankings = self._ranker.rank(queries, min(k, len(self.passages)))
        return [[Hit(self.passages[row], score) for row, score in ranking] for ranking in rankings]

    async def search_soon(self, query: object, k: int) -> list[Hit]:
        """Search in a batch with other callers. The query is checked first, so a bad one fails alone."""
        return await self._batcher((check_query(query), k))

    def _search_each(self, requests: list[tuple[str, int]]) -> list[list[Hit]]:
        found = self.search([query for query, _ in requests], max(k for _, k in requests))
        return [hits[:k] for hits, (_, k) in zip(found, requests, strict=True)]


def index_name(corpus: str | None, config: IndexConfig) -> str:
    """Return a name derived from the index's content. Raise InputError if its folder contradicts `config`."""
    folder = built_folder(config)
    return name_of(check_built(corpus, config, folder) if folder else describe(corpus, config))


def open_index(corpus: str | None, config: IndexConfig, store: Path, preload: bool = False) -> Index:
    """Open the index that `config` names, or else the one in `store`, which is built if it is missing.

    Pass `preload=True` for many searches: an index on network storage is then read into memory first.
    """
    ranker = make_ranker(config)
    if folder := built_folder(config):
        check_built(corpus, config, folder)
    else:
        assert corpus
        wanted = describe(corpus, config)
        folder = store / name_of(wanted)
        store.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            build_index(corpus, config, wanted, folder, ranker)
    if preload:  # The passages come last, since a search reads only a few of them.
        read_ahead(sorted(filter(Path.is_file, folder.iterdir()), key=lambda file: file.name == PASSAGES))
    return Index(folder, ranker)


def make_ranker(config: IndexConfig) -> Ranker:
    # Imported here, so that neither kind loads what only the other needs.
    if isinstance(config, DenseConfig):
        from raypipe.services.retrieval.dense import DenseRanker

        return DenseRanker(config)
    os.environ["JAX_PLATFORMS"] = "cpu"  # bm25s starts JAX if that is installed, and it would fill a GPU.
    from raypipe.services.retrieval.bm25 import Bm25Ranker

    return Bm25Ranker(config.version)
