"""Waits with a timeout, whose errors name what was waited for."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import ray

from actors.runtime.handles import get
from raypipe.util.errors import RunError

T = TypeVar("T")

MAX_CONCURRENCY = 20_000  # for an actor at which every generator has a call waiting


def timeout_error(what: str, seconds: float) -> RunError:
    return RunError(f"Waited {seconds:g} s for {what}. If it needs longer, raise run.timeout_s.")


async def within(seconds: float, what: str, work: Awaitable[T]) -> T:
    """Await `work`, and raise a RunError that names `what` if it takes longer than `seconds`."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise timeout_error(what, seconds) from None
        raise


def get_within(seconds: float, what: str, refs: Any) -> Any:
    """Block for the values of `refs`, and raise a RunError that names `what` after `seconds`."""
    try:
        return get(refs, seconds)
    except ray.exceptions.GetTimeoutError:
        raise timeout_error(what, seconds) from None


async def wait_until(
    condition: asyncio.Condition, predicate: Callable[[], object], seconds: float | None = None
) -> bool:
    """Wait until the predicate is true, and return False if that takes longer than `seconds`."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds), condition:
            return bool(await condition.wait_for(predicate))
    return False
