"""Keeps a generator's engine at the right version of the weights, for training and for evaluation."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import NoReturn, TypeVar

from ray.actor import ActorHandle

from actors.runtime.waiting import wait_until, within
from actors.workers.weights import Version, WeightStore
from raypipe.protocols.engine import Engine
from raypipe.util.concurrency import first_of

T = TypeVar("T")

_POLL_S = 20.0


class WeightFollower:
    """Loads each version that the store names, except while an evaluation holds the engine at its own.

    `drain` waits for the running training groups, `evict` ends them, and `on_load` follows each update.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        timeout_s: float,
        drain: Callable[[], Awaitable[None]],
        evict: Callable[[], Awaitable[None]],
        on_load: Callable[[], None],
    ) -> None:
        self._name, self._engine, self._timeout_s = name, engine, timeout_s
        self._drain, self._evict, self._on_load = drain, evict, on_load
        self._changed = asyncio.Condition()
        self._held: int | None = None  # the version that is being evaluated here
        self._holders = 0
        self._is_loading = self._is_exclusive = self._is_work_waiting = False
        self._blocked_s = 0.0

    @property
    def is_held(self) -> bool:
        return self._held is not None

    async def follow(self, store: ActorHandle[WeightStore]) -> NoReturn:
        while True:
            await self._load_next(store)
            await wait_until(self._changed, lambda: self._held != self._engine.version)

    async def allows(self, version: int, seconds: float | None = None) -> bool:
        """Wait until a training group may start on weights no older than `version`.

        With `seconds`, return False after that long, or as soon as an evaluation is in the way.
        """

        def may_start() -> bool:
            is_going_back = self._held is not None and self._held < self._engine.version
            return self._engine.version >= version and not (is_going_back or self._is_exclusive)

        def is_hopeless() -> bool:
            return (
                seconds is not None
                and self._held is not None
                and (self._held < version or self._is_exclusive)
            )

        started, self._is_work_waiting = time.monotonic(), True
        await wait_until(self._changed, lambda: may_start() or is_hopeless(), seconds)
        self._is_work_waiting = False
        self._blocked_s += time.monotonic() - started
        return may_start()

    @asynccontextmanager
    async def holding(self, version: int, is_exclusive: bool = False) -> AsyncIterator[None]:
        """Keep the engine at `version` for the block. With `is_exclusive`, no training group runs in it."""
        await wait_until(self._changed, lambda: self._held in (None, version))
        self._held, self._holders = version, self._holders + 1
        self._is_exclusive |= is_exclusive
        try:
            await self._notify()
            if is_exclusive:
                await self._evict()
            await wait_until(self._changed, lambda: self._engine.version == version and not self._is_loading)
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._held, self._is_exclusive = None, False
                await self._notify()

    async def until_released(self) -> None:
        await wait_until(self._changed, lambda: self._held is None)

    def take_blocked_seconds(self) -> float:
        """Return how long training work has waited for weights, or been paused, since the last call."""
        seconds, self._blocked_s = self._blocked_s, 0.0
        return seconds

    async def _load_next(self, store: ActorHandle[WeightStore]) -> None:
        from actors.workers.weight_transfer import fetch  # The driver imports this module, but not torch.

        if (version := await self._next_version(store)) is None:
            return
        buckets = [bucket async for bucket in fetch(version.buckets, self._timeout_s)]
        if version.number < self._engine.version:
            await self._drain()  # Older weights would make the running groups too old to be trained.
        if self._held not in (None, version.number):
            return  # The buckets stay on this node, in case they are still the newest after the evaluation.
        self._is_loading, paused_s = True, self._engine.paused_s
        update = self._engine.update_weights(version.number, _each(buckets), version.probe)
        await within(self._timeout_s, f"the engine to load weights {version.number}", update)
        self._is_loading = False
        if not self._is_work_waiting:  # Otherwise `allows` counts the pause.
            self._blocked_s += self._engine.paused_s - paused_s
        self._on_load()
        await self._notify()

    async def _next_version(self, store: ActorHandle[WeightStore]) -> Version | None:
        """Return the version that an evaluation waits for, or else the next from the store, or None."""

        def is_wanted() -> bool:
            return self._held not in (None, self._engine.version)

        poll_s = min(_POLL_S, self._timeout_s / 2)
        call: Awaitable[Version | None] = (
            store.get.remote(self._held)
            if is_wanted()
            else store.next_version.remote(self._name, self._engine.version, poll_s)
        )
        reply = asyncio.ensure_future(within(self._timeout_s, "the weight store", call))
        await (reply if is_wanted() else first_of(reply, wait_until(self._changed, is_wanted)))
        return reply.result() if reply.done() and not reply.cancelled() else None

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()


async def _each(values: Iterable[T]) -> AsyncIterator[T]:
    for value in values:
        yield value
