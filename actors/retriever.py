"""The retriever, on Ray Serve."""

import asyncio
import threading
import time
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica
from ray.util import get_node_ip_address

from actors.events import Placed
from actors.placement import actor_options
from raypipe.config.recipe import RetrieverConfig
from raypipe.retrieval.index import Hit, open_index
from raypipe.retrieval.queries import check_query
from raypipe.runs.layout import Layout
from raypipe.storage import home

_BATCH = 64
_ORPHAN_CHECK_S = 5


class Retriever:
    def __init__(self, run: str, corpus: str, config: RetrieverConfig, events: Any) -> None:
        _listen_on_the_nodes_address()
        threading.Thread(target=_leave_with_the_run, args=(run, events), daemon=True).start()
        self._index = open_index(corpus, config, home() / "indexes")
        self._top_k = config.top_k

    async def search(self, query: object) -> list[Hit]:
        # Checked before batching, so that a bad request fails alone.
        return await self._search_batch(check_query(query))

    @serve.batch(max_batch_size=_BATCH, batch_wait_timeout_s=0.005)
    async def _search_batch(self, queries: list[str]) -> list[list[Hit]]:
        # Off the event loop; and batches run one at a time, since an index need not be thread-safe.
        return await asyncio.to_thread(self._index.search, queries, self._top_k)


def _listen_on_the_nodes_address() -> None:
    """Once constructed, a replica opens a gRPC port on every address, and Serve has no setting for that."""
    host = get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(
        server, build_address(host, 0)
    )


def _leave_with_the_run(run: str, events: Any) -> None:
    """Serve's applications outlive their job, and one that was killed could not delete this one."""
    try:
        events.put(Placed("retriever"))
        while True:
            time.sleep(_ORPHAN_CHECK_S)
            events.size()
    except ray.exceptions.ActorDiedError:
        serve.delete(run, _blocking=False)


def start_retriever(name: str, corpus: str, layout: Layout, events: Any) -> Any:
    """A handle, once the index is built and served. No HTTP port is opened."""
    role, scale_s = layout.retriever, layout.recipe.cluster.scale_s
    scaling = {
        "min_replicas": role.fewest,
        "max_replicas": role.most,
        "target_ongoing_requests": _BATCH,
        "look_back_period_s": scale_s / 4,
        "metrics_interval_s": scale_s / 12,
        "upscale_delay_s": scale_s / 4,
        "downscale_delay_s": 4 * scale_s,  # An index is slow to load again.
    }
    serve.start(proxy_location="Disabled")
    deployment: Any = serve.deployment(
        Retriever,
        max_ongoing_requests=4 * _BATCH,  # The default of five would never fill a batch.
        max_constructor_retry_count=1,
        ray_actor_options=actor_options(role),
        autoscaling_config=scaling if role.most > role.fewest else None,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    application = deployment.bind(name, corpus, layout.recipe.retriever, events)
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        deployments = getattr(serve.status().applications.get(name), "deployments", {})
        causes = "\n".join(deployment.message for deployment in deployments.values())
        raise RuntimeError(f"The retriever did not start.\n{causes or error}") from None
