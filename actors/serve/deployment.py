"""What the run's applications on Ray Serve have in common. None opens an HTTP port."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.actor import ActorHandle
from ray.util import get_node_ip_address

from actors.runtime.host import Host
from actors.runtime.patches import bind_replica_to, delete_application, require_background_delete
from actors.runtime.placement import actor_options
from raypipe.launch.layout import Role

_ORPHAN_CHECK_S = 5
_STARTS = 4


@dataclass(frozen=True)
class Application:
    """A description of one Serve application: its replicas' class, arguments and deployment options."""

    name: str
    role: Role
    replica_class: type
    arguments: tuple[Any, ...]
    options: dict[str, Any]


def deploy(applications: Sequence[Application], silence_s: float) -> None:
    """Start the applications and wait until all are ready, in one call: Serve's client is not thread-safe."""
    require_background_delete()
    serve.start(proxy_location="Disabled")
    for tries_left in reversed(range(_STARTS)):
        try:
            serve.run_many(
                [serve.RunTarget(_bind(each, silence_s), each.name, None) for each in applications]
            )
            return
        except RuntimeError:
            if not (failed := _failure(applications)):
                raise
            # A replica that raised would raise again, but one that died may only have lost its node.
            if not (tries_left and "ActorDiedError" in failed[1]):
                raise RuntimeError(f"The {failed[0].role.name} did not start.\n{failed[1]}") from None
            serve.delete(failed[0].name)


def _failure(applications: Sequence[Application]) -> tuple[Application, str] | None:
    """Return an application that failed to start, with Serve's message."""
    statuses = serve.status().applications
    for each in applications:
        for deployment in getattr(statuses.get(each.name), "deployments", {}).values():
            if deployment.status == "DEPLOY_FAILED":
                return each, deployment.message
    return None


def autoscaling(role: Role, requests: float, scale_s: float) -> dict[str, Any]:
    """Return Serve's options for scaling between the role's min and max, at `requests` per replica."""
    if role.max_workers == role.min_workers:
        return {"num_replicas": role.min_workers}
    config = {
        "min_replicas": role.min_workers,
        "max_replicas": role.max_workers,
        "target_ongoing_requests": requests,
        "look_back_period_s": scale_s / 4,
        "metrics_interval_s": scale_s / 12,
        "upscale_delay_s": scale_s / 4,
        "downscale_delay_s": 4 * scale_s,  # An index or a model is slow to load again.
    }
    return {"autoscaling_config": config}


def _bind(application: Application, silence_s: float) -> Any:
    deployment: Any = serve.deployment(
        application.replica_class,
        max_constructor_retry_count=1,
        # It takes three failed checks to replace a frozen replica. A dead one is noticed at the first.
        health_check_period_s=min(5, silence_s / 4),
        health_check_timeout_s=silence_s / 3,
        graceful_shutdown_timeout_s=min(20, silence_s),
        ray_actor_options=actor_options(application.role),
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
        **application.options,
    )
    return deployment.bind(*application.arguments)


def init_replica(role: Role, host: ActorHandle[Host]) -> None:
    """Bind a replica's port to its node's address, and tie it to the run. Call this in its constructor."""
    bind_replica_to(get_node_ip_address())
    application = serve.get_replica_context().app_name
    threading.Thread(target=_delete_when_host_dies, args=(application, role, host), daemon=True).start()


def _delete_when_host_dies(application: str, role: Role, host: ActorHandle[Host]) -> None:
    """Keep telling the host that the role is placed, and delete the application once the host is dead.

    Serve's applications outlive their job, and a job that was killed cannot delete them itself.
    """
    try:
        while True:
            ray.get(host.placed.options(max_task_retries=-1).remote(role.name))
            time.sleep(_ORPHAN_CHECK_S)
    except ray.exceptions.ActorDiedError:
        delete_application(application, wait=False)
