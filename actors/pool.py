"""The pool of generators, which grows and shrinks while the run goes on."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import ray

from actors.metrics import Metrics
from actors.placement import unplaced
from actors.waiting import Changes, within
from raypipe.runs.layout import Role

_CLOSING_S = 2


class GeneratorPool:
    def __init__(
        self,
        role: Role,
        spawn: Callable[[str], Any],
        note: Callable[[str], None],
        metrics: Metrics,
        placement_s: float,
        timeout_s: float,
    ) -> None:
        self._role, self._spawn, self._note, self._metrics = role, spawn, note, metrics
        self._placement_s, self._timeout_s = placement_s, timeout_s
        self._names = (f"generator-{number}" for number in itertools.count())
        self._actors: dict[str, Any] = {}
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._changes = Changes()
        # Set once the tools answer. Until then, which may be hours, leases would only expire.
        self.may_sample = asyncio.Event()
        self.starting: list[str] = []
        self.ready: list[str] = []

    async def run(self) -> None:
        """Starts the fewest, and raises the first failure of any."""
        for _ in range(self._role.fewest):
            self._add(is_needed=True)
        if failure := await self._changes.until(lambda: self._failure, seconds=None):
            raise failure

    async def some(self) -> list[Any]:
        """Those that are ready, as soon as there is one. A call made at once ends before they retire."""
        names = await self._changes.until(lambda: self.ready or None, seconds=None)
        return [self._actors[name] for name in names or ()]

    def resize(self, size: int) -> None:
        while len(self.starting) + len(self.ready) < size:
            self._add(is_needed=False)
        while len(self.starting) + len(self.ready) > size:
            if self.starting:
                self._lives[self.starting.pop()].cancel()
            else:
                self._watch(self._retire(self.ready.pop()))
        self._changed()

    def close(self) -> None:
        """Engines get a moment to remove their scratch files and end their own processes."""
        closing = [self._actors[name].close.remote() for name in self.ready]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_S)
        for actor in self._actors.values():
            ray.kill(actor)

    def _add(self, is_needed: bool) -> None:
        name = next(self._names)
        self._actors[name] = self._spawn(name)
        self.starting.append(name)
        self._lives[name] = self._watch(self._live(name, is_needed))
        self._changed()

    async def _live(self, name: str, is_needed: bool) -> None:
        actor = self._actors[name]
        try:
            await asyncio.wait_for(actor.__ray_ready__.remote(), self._placement_s)
        except TimeoutError:
            error = unplaced(self._role, self._placement_s)
            if is_needed:
                raise error from None
            self._note(f"Going on without {name}. {error}")
            self.starting.remove(name)
            self._changed()
            return
        await within(self._timeout_s, f"{name} to start its engine", actor.start.remote())
        self.starting.remove(name)
        self.ready.append(name)
        self._changed()
        await self.may_sample.wait()
        await actor.run.remote()

    async def _retire(self, name: str) -> None:
        await within(self._timeout_s, f"{name} to finish its groups", self._actors[name].retire.remote())
        self._lives[name].cancel()

    def _watch(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        with suppress(asyncio.CancelledError):
            self._failure = self._failure or task.exception()
        for name in [name for name, life in self._lives.items() if life is task and name not in self.ready]:
            del self._lives[name]
            ray.kill(self._actors.pop(name))
        self._changed()

    def _changed(self) -> None:
        self._metrics.set("generators", len(self.starting), state="starting")
        self._metrics.set("generators", len(self.ready), state="ready")
        self._changes.announce()
