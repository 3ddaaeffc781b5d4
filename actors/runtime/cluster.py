"""Connects to the user's Ray cluster, or starts a private one on loopback and ends it again."""

import gc
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import psutil

from actors.runtime.patches import signals_left_to_us
from raypipe.util.reaper import Reaper

if TYPE_CHECKING:
    from raypipe.launch.nodes import Cluster

_CLOSED_PORT = "http://127.0.0.1:9"
_PROXY = {"http_proxy": _CLOSED_PORT, "no_proxy": "127.0.0.1,localhost"}
_SAVED_PREFIX = "RAYPIPE_USERS_"
_LOCAL_DEFAULTS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, on any system.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Otherwise a Serve thread starts another Ray after ours has ended.
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process would take nearly all of a core.
    "RAY_enable_worker_prestart": "0",  # No actor could use such a worker, which lacks our runtime_env.
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "TOKENIZERS_PARALLELISM": "false",
}


def is_local() -> bool:
    """Return whether to start a private Ray, which is so unless RAY_ADDRESS is set.

    `ray job submit` sets that variable, as do users who want their own cluster.
    """
    return "RAY_ADDRESS" not in os.environ


def prepare_environment() -> None:
    """Set up this process. Call this before importing ray, which reads some variables only on import."""
    _raise_gc_threshold()
    if is_local():
        loopback = next((name for name in psutil.net_if_addrs() if name in ("lo", "lo0")), "lo")
        for name, value in (_LOCAL_DEFAULTS | {"GLOO_SOCKET_IFNAME": loopback}).items():
            os.environ.setdefault(name, value)


@contextmanager
def connect(object_store_bytes: int | None = None, preloaded: Sequence[str] = ()) -> Iterator[str | None]:
    """Connect to Ray for the block. Yield the dashboard's address if this started the cluster, or None.

    The arguments apply only to a cluster that is started here. If `object_store_bytes` is None, Ray chooses.
    If there are `preloaded` modules, its workers are forked from a process that has imported them.
    """
    prepare_environment()
    import ray

    if ray.is_initialized():
        yield None
        return
    if not is_local():
        try:
            _init()
            yield None
        finally:
            ray.shutdown()
        return
    from actors.runtime.forking import forked_workers
    from actors.runtime.placement import ALLOCATOR

    reaper, launcher = Reaper(), forked_workers(preloaded, ALLOCATOR) if preloaded else nullcontext()
    try:
        with _block_plain_http(), reaper.marking(), launcher:
            context = _init(
                address="local",
                include_dashboard=True,
                object_store_memory=object_store_bytes,
                runtime_env={"worker_process_setup_hook": f"{__name__}.prepare_worker"},
            )
        yield f"http://{context.dashboard_url}"
    finally:
        with reaper.reaping():
            ray.shutdown()


def users_cluster() -> "Cluster | None":
    """Return the cluster that RAY_ADDRESS names, or None if that is not set or does not answer."""
    if is_local():
        return None
    from actors.runtime.nodes import describe_cluster

    with suppress(OSError, ValueError):
        address = urlsplit("//" + os.environ["RAY_ADDRESS"].rpartition("://")[2])
        if address.port:  # Ray would try a closed port for minutes.
            socket.create_connection((address.hostname, address.port), timeout=5).close()
        with connect():
            return describe_cluster(is_local=False)
    print("Warning: no cluster answers at RAY_ADDRESS, so its nodes are not checked.", file=sys.stderr)
    return None


def _init(**options: Any) -> Any:
    import ray

    with signals_left_to_us():
        return ray.init(**options)


@contextmanager
def _block_plain_http() -> Iterator[None]:
    """Point `http_proxy` at a closed port, for the processes that are started in the block.

    Ray's dashboard queries cloud metadata addresses to learn where it runs, and has no switch for that. The
    user's own proxy settings reach the workers in environment variables, because they may hold a password and
    a runtime_env is logged.
    """
    os.environ.update({_SAVED_PREFIX + name: os.environ[name] for name in _PROXY if name in os.environ})
    os.environ.update(_PROXY)
    try:
        yield
    finally:
        _restore_proxy()


def prepare_worker() -> None:
    """Set up a worker process of the private cluster. Ray calls this as its setup hook."""
    _raise_gc_threshold()
    _restore_proxy()


def _raise_gc_threshold() -> None:
    """Collect garbage less often: by default it takes a fifth of the import of torch and transformers."""
    gc.set_threshold(50_000, 20, 20)


def _restore_proxy() -> None:
    if os.environ.get("http_proxy") != _CLOSED_PORT:
        return
    for name in _PROXY:
        os.environ.pop(name, None)
        if _SAVED_PREFIX + name in os.environ:
            os.environ[name] = os.environ.pop(_SAVED_PREFIX + name)
