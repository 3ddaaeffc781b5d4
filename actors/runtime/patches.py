"""Every use of a private Ray name. Each is looked up first, so that a Ray without it fails loudly."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raypipe.util.errors import RunError


def _missing(name: str) -> RunError:
    import ray

    return RunError(
        f"Ray {ray.__version__} has no {name}, which raypipe needs. Install the version that it requires."
    )


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise _missing(f"{module}.{name}") from None


def _replace(module: str, name: str, value: Any) -> Any:
    """Replace a private name, and return what it was."""
    original = _private(module, name)
    setattr(importlib.import_module(module), name, value)
    return original


@contextmanager
def _replaced(module: str, name: str, value: Any) -> Iterator[None]:
    original = _replace(module, name, value)
    try:
        yield
    finally:
        _replace(module, name, original)


@contextmanager
def signals_left_to_us() -> Iterator[None]:
    """Keep `ray.init` from handling SIGTERM, and from starting its daemons in our process group."""

    class InOwnSession(_private("ray._private.services", "ConsolePopen")):  # type: ignore[misc]
        """A daemon that a signal to the whole process group leaves up, so that the run can save."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"start_new_session": True})

    with (
        # Ray's own handler raises at whatever line is running, which may swallow the signal.
        _replaced("ray._private.utils", "set_sigterm_handler", lambda _: None),
        _replaced("ray._private.services", "ConsolePopen", InOwnSession),
    ):
        yield


@contextmanager
def worker_launcher(script: str) -> Iterator[str]:
    """Have `ray.init` start workers with a script of ours, and yield the path of its own."""
    usual = _private("ray._private.workers.setup_worker", "__file__")
    with _replaced("ray._private.ray_constants", "SETUP_WORKER_FILENAME", script):
        yield usual


def bind_replica_to(address: str) -> None:
    """Make this Serve replica open its gRPC port on one address. Serve would use all, and has no setting."""
    build_address = _private("ray._common.network_utils", "build_address")
    add_port = _private("ray._common.tls_utils", "add_port_to_grpc_server")
    _replace(
        "ray.serve._private.replica",
        "add_port_to_grpc_server",
        lambda server, _: add_port(server, build_address(address, 0)),
    )


def require_background_delete() -> None:
    """Raise unless `delete_application` can work. Its own callers are cleaning up, and cannot raise."""
    from ray import serve

    if "_blocking" not in inspect.signature(serve.delete).parameters:
        raise _missing("serve.delete(_blocking=...)")


def delete_application(name: str, wait: bool) -> None:
    """Delete a Serve application. Only a private argument can skip the wait."""
    from ray import serve

    serve.delete(name, _blocking=wait)


def free_resources_by_node() -> list[dict[str, float]]:
    """Return the resources that no job holds on each live node."""
    return list(_private("ray._private.state", "available_resources_per_node")().values())
