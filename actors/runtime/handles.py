"""Ray's calls on actors and objects, which also work on the local actors of a job with no Ray."""

import copy
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle

from actors.runtime.local_actor import LocalActor, LocalRef


def put(value: Any) -> Any:
    """Store a copy of a value, and return a reference to it. The calling process owns it."""
    if ray.is_initialized():
        return ray.put(value)
    stored: Future[Any] = Future()
    stored.set_result(copy.deepcopy(value))
    return LocalRef(stored)


def get(refs: Any, seconds: float) -> Any:
    """Return the value of a reference, or of each in a list. Raise GetTimeoutError after `seconds`."""
    if isinstance(refs, LocalRef):
        if not wait([refs.future], seconds).done:
            raise ray.exceptions.GetTimeoutError
        return refs.future.result()
    return ray.get(refs, timeout=seconds) if ray.is_initialized() else [get(ref, seconds) for ref in refs]


def let_finish(calls: list[Any], seconds: float) -> None:
    """Wait up to `seconds` for remote calls. Local calls are skipped, since they need this thread."""
    if remote := [call for call in calls if not isinstance(call, LocalRef)]:
        ray.wait(remote, num_returns=len(remote), timeout=seconds)


def node_file(actor: ActorHandle[Any] | None) -> Path | None:
    """Return a path on this node's disk that stands for an actor, and is the same in every process."""
    if actor is None or isinstance(actor, LocalActor):
        return None
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), f"raypipe-{actor._actor_id.hex()}")


def kill(actor: ActorHandle[Any]) -> None:
    if isinstance(actor, LocalActor):
        actor.kill()
    else:
        ray.kill(actor)
