"""The index that a run serves."""

import itertools
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from raypipe.config.data import WorldConfig
from raypipe.config.search import DenseConfig, IndexConfig, ToolsConfig
from raypipe.data.files import write_dataset
from raypipe.data.world import generate_world
from raypipe.models.memory import LIGHT_PROCESS_BYTES, PROCESS_BYTES, Memory
from raypipe.problem import Passage
from raypipe.services.base import Call, Resources, Wait
from raypipe.services.retrieval.building import PASSAGES
from raypipe.services.retrieval.index import BATCH, index_name, open_index
from raypipe.services.retrieval.manifest import MANIFEST, built_folder, read_manifest
from raypipe.services.retrieval.outdated import build_warnings, built_warnings
from raypipe.services.retrieval.passages import Passages, read_passages
from raypipe.services.retrieval.sizes import IndexSize, estimate, first_passages
from raypipe.services.search.client import SearchClient
from raypipe.services.search.service import SearchService
from raypipe.util.errors import InputError
from raypipe.util.storage import Folder, expand, home

_CORPUS_ROWS_CHECKED = 100_000  # The rest are checked as the index is built.
_SAMPLE_ROWS = 2000


class IndexService(SearchService):
    """Searches a BM25 or FAISS index of a corpus, or else of the sample world."""

    topic = "data"

    def __init__(
        self, config: IndexConfig, tools: ToolsConfig, corpus: str | None, world: WorldConfig | None
    ) -> None:
        super().__init__(tools)
        self._config, self._corpus, self._world = config, corpus, world

    def check(self) -> str:
        config = self._config
        if self._corpus:
            deque(itertools.islice(read_passages(self._corpus, config), _CORPUS_ROWS_CHECKED), maxlen=0)
        elif not self._world and (not config.index or expand(config.index).is_file()):
            raise InputError(
                "The agent needs a corpus to search. Set data.corpus (or give --corpus), or "
                "retriever.index to a folder that `raypipe index build` made, or another retriever.kind."
            )
        if built_folder(config):
            index_name(self._corpus, config)  # It refuses a folder that is not what the recipe says.
        return f"about {self._size().passages:,} passages"

    def warnings(self) -> list[str]:
        config, folder = self._config, built_folder(self._config)
        with self._corpus_file() as corpus:
            if not folder and config.version == 1:
                folder = home() / "indexes" / index_name(corpus, config)
            if folder and (folder / MANIFEST).exists():
                return built_warnings(folder, corpus, config)
            return build_warnings(str(corpus), config)

    def sample(self) -> list[Passage]:
        """Return some of the passages that it searches, without building the index."""
        if folder := built_folder(self._config):
            return Passages(folder / PASSAGES).sample(_SAMPLE_ROWS)
        if self._world:
            return generate_world(self._world).corpus
        return first_passages(str(self._corpus), self._config)

    def start(self) -> Call:
        with self._corpus_file() as corpus:
            index = open_index(corpus, self._config, home() / "indexes", preload=True)
        return partial(index.search_soon, k=self._config.top_k)

    def identity(self) -> dict[str, str]:
        with self._corpus_file() as corpus:
            return {"index": index_name(corpus, self._config)}

    def resources(self) -> Resources:
        gpus = self._config.gpus if isinstance(self._config, DenseConfig) else 0
        return Resources(4 * BATCH, "retriever", self._config.max_workers, gpus)

    def memory(self) -> Memory:
        """Estimate a replica. The passages themselves are mapped from the disk, and not counted."""
        config, size = self._config, self._size()
        held = max(size.to_build, size.to_search)
        if not isinstance(config, DenseConfig):
            return Memory(LIGHT_PROCESS_BYTES + held)
        return Memory(PROCESS_BYTES + held, config.gpus and PROCESS_BYTES + size.to_search / 2 / config.gpus)

    def client(self, call: Call, until_up: Wait | None = None) -> Call:
        async def passages(query: str) -> list[Passage]:
            return [hit.passage for hit in await call(query)]

        return SearchClient(passages, self._tools, until_up).search

    @contextmanager
    def _corpus_file(self) -> Iterator[str | None]:
        if not self._world:
            yield self._corpus
            return
        # The sample world follows from its settings, so any node can write it again.
        with tempfile.TemporaryDirectory() as scratch:
            write_dataset(generate_world(self._world), Folder(scratch))
            yield f"{scratch}/corpus.jsonl"

    def _size(self) -> IndexSize:
        if folder := built_folder(self._config):
            held = sum(path.stat().st_size for path in folder.iterdir() if path.name != PASSAGES)
            return IndexSize(read_manifest(folder)["passages"], 0, held, 0)
        return estimate(
            generate_world(self._world).corpus if self._world else str(self._corpus), self._config
        )
