"""The pool of generators, which grows and shrinks while the run goes on, and replaces those that it loses."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from ray.actor import ActorHandle

from actors.runtime.failures import is_death
from actors.runtime.handles import kill, let_finish
from actors.runtime.health import watch
from actors.runtime.metrics import Metrics
from actors.runtime.placement import placement_error
from actors.runtime.waiting import within
from actors.workers.generator import Generator
from raypipe.flow.pool import PoolState, Resize
from raypipe.launch.layout import Layout
from raypipe.util.concurrency import first_of
from raypipe.util.errors import Lost

_CLOSE_TIMEOUT_S = 2


class GeneratorPool:
    """The generator actors, which are started, watched and stopped as a PoolState decides."""

    def __init__(
        self,
        layout: Layout,
        spawn: Callable[[str], ActorHandle[Generator]],
        note: Callable[[str], None],
        metrics: Metrics,
    ) -> None:
        self._role, self._spawn, self._note, self._metrics = layout.generator, spawn, note, metrics
        self._cluster, self._timeout_s = layout.recipe.cluster, layout.recipe.run.timeout_s
        self.state = PoolState(self._role.min_workers, self._role.max_workers)
        # Set once the tools answer, which may take hours. A lease taken before then would only expire.
        self.may_sample = asyncio.Event()
        self._actors: dict[str, ActorHandle[Generator]] = {}
        self._supervisors: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: asyncio.Queue[BaseException] = asyncio.Queue()
        self._became_ready = asyncio.Condition()

    async def run(self, release: Callable[[str], object]) -> None:
        """Start `min_workers` generators, and raise the first failure that a new generator would not fix.

        `release` takes back the leases of a generator that is lost.
        """
        self._release = release
        self.resize(self._role.min_workers)
        raise await self._failures.get()

    async def ready(self, other_than: ActorHandle[Generator] | None = None) -> list[ActorHandle[Generator]]:
        """Return the ready generators, once there is one.

        A call that is made to one of them straight away finishes before that generator retires.
        """

        def others() -> list[ActorHandle[Generator]]:
            return [actor for name in self.state.ready if (actor := self._actors[name]) is not other_than]

        async with self._became_ready:
            return await self._became_ready.wait_for(others)

    def actor(self, name: str) -> ActorHandle[Generator]:
        return self._actors[name]

    def resize(self, size: int) -> None:
        self._apply(self.state.resize(size))

    def close(self) -> None:
        """Stop every generator. Engines get a moment to remove their files and end their processes."""
        for task in self._tasks:
            task.cancel()
        let_finish([self._actors[name].close.remote() for name in self.state.ready], _CLOSE_TIMEOUT_S)
        for actor in self._actors.values():
            kill(actor)

    def _apply(self, change: Resize) -> None:
        for name in change.start:
            self._actors[name] = self._spawn(name)
            self._supervisors[name] = self._start_task(self._supervise(name))
        for name in change.cancel:
            self._supervisors[name].cancel()
        for name in change.retire:
            self._start_task(self._retire(name))
        self._update_gauges()

    async def _supervise(self, name: str) -> None:
        """Start a generator's engine once it is placed, watch it, and replace it if it is lost."""
        actor = self._actors[name]
        try:
            if await self._is_placed(name):
                await within(self._timeout_s, f"{name} to start its engine", actor.start.remote())
                async with self._became_ready:
                    self.state.started(name)
                    self._became_ready.notify_all()
                self._update_gauges()
                await first_of(self._sample(actor), watch(name, actor, self._cluster.silence_s))
        except Exception as error:
            if not self.state.can_replace(name, is_death(error)):
                raise
            cause = getattr(error, "cause", error)
            print(f"Lost {name}: {cause}")
            self._release(name)
            change = self.state.replace(name, cause)
            self._note(f"{cause if isinstance(cause, Lost) else f'{name} died'}. Its problems are reissued.")
            self._apply(change)

    async def _is_placed(self, name: str) -> bool:
        try:
            await asyncio.wait_for(self._actors[name].__ray_ready__.remote(), self._cluster.placement_s)
        except TimeoutError:
            error = placement_error(self._role, self._cluster.placement_s)
            if not self.state.give_up_on(name):
                raise error from None
            self._note(f"Going on without {name}. {error}")
            return False
        return True

    async def _sample(self, actor: ActorHandle[Generator]) -> None:
        await self.may_sample.wait()
        await actor.run.remote()

    async def _retire(self, name: str) -> None:
        supervisor = self._supervisors[name]
        try:
            await within(self._timeout_s, f"{name} to finish its groups", self._actors[name].retire.remote())
        except Exception as error:
            if not is_death(error):
                raise
        else:
            supervisor.cancel()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._failures.put_nowait(error)
        for name, supervisor in list(self._supervisors.items()):
            if supervisor is task and name not in self.state.ready:
                del self._supervisors[name]
                kill(self._actors.pop(name))
        self._update_gauges()

    def _update_gauges(self) -> None:
        self._metrics.set("generators", len(self.state.starting), state="starting")
        self._metrics.set("generators", len(self.state.ready), state="ready")
