"""The retriever, on Ray Serve."""

import asyncio
from typing import Any

from ray import serve

from actors.serving import Application, settle_in
from raypipe.config.recipe import RetrieverConfig
from raypipe.retrieval.index import Hit, open_index
from raypipe.retrieval.queries import check_query
from raypipe.runs.layout import Layout, Role
from raypipe.storage import home

_BATCH = 64


class Retriever:
    def __init__(self, corpus: str, config: RetrieverConfig, role: Role, events: Any) -> None:
        settle_in(role, events)
        self._index = open_index(corpus, config, home() / "indexes")
        self._top_k = config.top_k

    async def search(self, query: object) -> list[Hit]:
        # Checked before batching, so that a bad request fails alone.
        return await self._search_batch(check_query(query))

    @serve.batch(max_batch_size=_BATCH, batch_wait_timeout_s=0.005)
    async def _search_batch(self, queries: list[str]) -> list[list[Hit]]:
        # Off the event loop; and batches run one at a time, since an index need not be thread-safe.
        return await asyncio.to_thread(self._index.search, queries, self._top_k)


def retriever_application(name: str, corpus: str, layout: Layout, events: Any) -> Application:
    role, scale_s = layout.retriever, layout.recipe.cluster.scale_s
    assert role
    scaling = {
        "min_replicas": role.fewest,
        "max_replicas": role.most,
        "target_ongoing_requests": _BATCH,
        "look_back_period_s": scale_s / 4,
        "metrics_interval_s": scale_s / 12,
        "upscale_delay_s": scale_s / 4,
        "downscale_delay_s": 4 * scale_s,  # An index is slow to load again.
    }
    options = {
        "max_ongoing_requests": 4 * _BATCH,  # The default of five would never fill a batch.
        "autoscaling_config": scaling if role.most > role.fewest else None,
    }
    return Application(name, role, Retriever, (corpus, layout.recipe.retriever, role, events), options)
