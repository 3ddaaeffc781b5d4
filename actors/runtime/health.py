"""Noticing that an actor has died or frozen, and calling one that Ray will restart."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import ray
from ray.actor import ActorHandle

from actors.runtime.failures import is_death
from actors.runtime.waiting import within
from raypipe.util.errors import Crashed, Lost

T = TypeVar("T")

_PING_S = 1.0
_UNLIMITED = 1 << 30


def unqueued(actor_class: type) -> dict[str, Any]:
    """Return the options with which an async actor starts every call at once.

    A ping is an ordinary call, so under any limit it waits behind the others, and a busy actor seems silent.
    An actor with no async method gets none, since each of its calls takes a thread.
    """
    is_async = inspect.getmembers(actor_class, inspect.iscoroutinefunction)
    return {"max_concurrency": _UNLIMITED} if is_async else {}


async def watch(role: str, actor: ActorHandle[Any], silence_s: float) -> NoReturn:
    """Ping an actor that has started, and raise Lost once it dies or is silent for `silence_s`."""
    while True:
        ping: asyncio.Future[bool] = asyncio.ensure_future(actor.__ray_ready__.remote())
        try:
            # Count short waits, so that a pause of the driver itself does not count as silence.
            for _ in range(max(1, round(silence_s / _PING_S))):
                if (await asyncio.wait([ping], timeout=_PING_S))[0]:
                    break
            else:
                raise Lost(f"{role} was silent for cluster.silence_s = {silence_s:g} s")
        finally:
            ping.cancel()
        if ping.exception():
            raise Lost(f"{role} died") from ping.exception()
        await asyncio.sleep(_PING_S)


async def keep_alive(
    role: str,
    actor: ActorHandle[Any],
    silence_s: float,
    timeout_s: float,
    note: Callable[[str], None],
    until_placed: Callable[[], Awaitable[None]] | None = None,
) -> NoReturn:
    """Watch a restartable actor, and restart it if it freezes. Ray restarts it only if it dies.

    For an actor that needs a node, `until_placed` is awaited at each start.
    """
    while True:
        if until_placed:
            await until_placed()
        await within(timeout_s, f"{role} to start", until_up(actor))
        try:
            await watch(role, actor, silence_s)
        except Lost as loss:
            note(f"{loss}, and is restarted.")
            if loss.__cause__ is None:
                ray.kill(actor, no_restart=False)


async def until_up(actor: ActorHandle[Any]) -> None:
    """Wait until the actor answers, through any number of restarts."""
    await actor.__ray_ready__.options(max_task_retries=-1).remote()


async def retry_on_actor_death(
    role: str, call: Callable[[], Awaitable[T]], recover: Callable[[], Awaitable[Any]], tries: int = 2
) -> T:
    """Await `call()`, and if its actor crashes, await `recover()` and try once more.

    A crash in the last of its `tries` raises Crashed, since the call itself may be the cause.
    """
    for _ in range(tries):
        try:
            return await call()
        except Exception as error:
            if not is_death(error):
                raise
        await recover()
    raise Crashed(role)


async def ask(
    role: str, actor: ActorHandle[Any], method: str, *arguments: Any, seconds: float, tries: int = 2
) -> Any:
    """Call a method of a restartable actor, with a timeout and by default one retry after a crash."""
    calling = retry_on_actor_death(
        role, lambda: getattr(actor, method).remote(*arguments), lambda: until_up(actor), tries
    )
    return await within(seconds, f"a {role}", calling)
