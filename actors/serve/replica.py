"""Hosts any service on Ray Serve."""

import copy
import os
import sys
from typing import Any

from ray.actor import ActorHandle

from actors.runtime.host import Host
from actors.runtime.placement import threads_here
from actors.serve.deployment import Application, autoscaling, init_replica
from raypipe.launch.layout import Role
from raypipe.services.base import Service
from raypipe.util.errors import Outage


class Replica:
    """One copy of a service."""

    def __init__(self, service: Service, role: Role, host: ActorHandle[Host]) -> None:
        init_replica(role, host)
        if role.has_model:
            os.environ["OMP_NUM_THREADS"] = str(threads_here(role))  # Before torch is imported.
        if (torch := sys.modules.get("torch")) and (
            threads := os.environ.get("OMP_NUM_THREADS", "")
        ).isdigit():
            torch.set_num_threads(int(threads))  # A forked worker has imported it already.
        # Serve pickles these arguments again, and a started service may hold locks or sockets.
        self._call = copy.copy(service).start()

    async def call(self, *arguments: Any) -> Any:
        try:
            return await self._call(*arguments)
        except Outage as error:
            return error  # A raised error would reach the caller wrapped in a traceback.


def service_application(
    name: str, service: Service, role: Role, scale_s: float, host: ActorHandle[Host]
) -> Application:
    """Describe a service's replicas, which scale up once they are a quarter full."""
    resources = service.resources()
    assert resources
    options = {
        "max_ongoing_requests": resources.concurrency,
        **autoscaling(role, resources.concurrency / 4, scale_s),
    }
    return Application(name, role, Replica, (service, role, host), options)
