"""The retriever, on Ray Serve."""

from typing import Any

from actors.serving import Application, settle_in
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
    scaling = {
        "min_replicas": role.fewest,
        "max_replicas": role.most,
        "target_ongoing_requests": BATCH,
        "look_back_period_s": scale_s / 4,
        "metrics_interval_s": scale_s / 12,
        "upscale_delay_s": scale_s / 4,
        "downscale_delay_s": 4 * scale_s,  # An index is slow to load again.
    }
    options = {
        "max_ongoing_requests": 4 * BATCH,  # The default of five would never fill a batch.
        "autoscaling_config": scaling if role.most > role.fewest else None,
    }
    return Application(name, role, Retriever, (corpus, layout.recipe.retriever, role, host), options)
