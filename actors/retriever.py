"""The retriever, on Ray Serve."""

from typing import Any

from actors.serving import Application, autoscaling, settle_in
from raypipe.config.search import IndexConfig
from raypipe.retrieval.base import Hit
from raypipe.retrieval.index import BATCH, open_index
from raypipe.runs.layout import Layout, Role
from raypipe.storage import home


class Retriever:
    def __init__(self, corpus: str | None, config: IndexConfig, role: Role, host: Any) -> None:
        settle_in(role, host)
        self._index = open_index(corpus, config, home() / "indexes")
        self._top_k = config.top_k

    async def search(self, query: object) -> list[Hit]:
        return await self._index.search_soon(query, self._top_k)


def retriever_application(name: str, corpus: str | None, layout: Layout, host: Any) -> Application:
    role, scale_s = layout.retriever, layout.recipe.cluster.scale_s
    assert role
    options = {
        "max_ongoing_requests": 4 * BATCH,  # The default of five would never fill a batch.
        **autoscaling(role, BATCH, scale_s),
    }
    return Application(name, role, Retriever, (corpus, layout.recipe.retriever, role, host), options)
