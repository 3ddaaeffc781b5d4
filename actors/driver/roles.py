"""One set of a job's actors, which are started together and end together."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from ray.actor import ActorHandle

from actors.driver.job import Job
from actors.driver.pool import GeneratorPool
from actors.runtime.handles import kill
from actors.runtime.health import keep_alive, unqueued, watch
from actors.runtime.placement import actor_options, keep_freed_memory, placement_error
from actors.runtime.waiting import within
from actors.workers.events import GeneratorLinks
from actors.workers.generator import Generator
from actors.workers.judge import Judge
from actors.workers.queue import Queue
from actors.workers.tools import SpreadTool, Tool
from actors.workers.weights import WeightStore
from raypipe.launch.layout import Role
from raypipe.launch.spreading import tool_role
from raypipe.services.base import Service, tools_of
from raypipe.util.concurrency import together

T = TypeVar("T")


class Roles:
    """A set of actors. A rollback makes a new set, which nothing from the discarded weights can reach."""

    def __init__(self, job: Job) -> None:
        self.job, self.layout, self._recipe = job, job.layout, job.layout.recipe
        self.pool = GeneratorPool(self.layout, self._start_generator, job.display.note, job.metrics)
        self._actors: dict[str, ActorHandle[Any]] = {}
        self._restarting: set[str] = set()
        self._spread: dict[str, Role] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.values():
            kill(actor)
        self.pool.close()

    def start(
        self, role: str, actor_class: type[T], *arguments: Any, restarts: bool = False, **options: Any
    ) -> ActorHandle[T]:
        """Start an actor. Pass `restarts=True` for a stateless one: the loss of any other ends the set."""
        options = unqueued(actor_class) | options
        actor = self.job.start(role, actor_class, *arguments, max_restarts=-1 if restarts else 0, **options)
        self._actors[role] = actor
        if restarts:
            self._restarting.add(role)
        return actor

    async def run(
        self,
        store: ActorHandle[WeightStore] | None = None,
        queue: ActorHandle[Queue] | None = None,
        judges: Sequence[ActorHandle[Judge]] = (),
    ) -> None:
        """Start the tools and the generators, and go on until a role that holds state is lost."""
        tools = {
            section: [self._start_tool(section, service, n) for n in range(self._recipe.tools.workers)]
            for section, service in tools_of(self.job.services).items()
        }
        self._links = GeneratorLinks(self.job.name, tools, store, queue, judges, self.job.served)
        release = queue.release.remote if queue is not None else lambda _: None
        await together([self.pool.run(release), *(self._watch(*each) for each in self._actors.items())])

    async def within(self, what: str, work: Awaitable[T]) -> T:
        """Await `work`, and raise a RunError that names `what` if it outlasts `run.timeout_s`."""
        return await within(self._recipe.run.timeout_s, what, work)

    def _start_tool(self, section: str, service: Service, number: int) -> ActorHandle[Any]:
        name, run = f"{service.tool}-{number}", self.job.name
        if not (needs := tool_role(self.layout, service)):
            return self.start(name, Tool, run, service, self.job.served.get(section), restarts=True)
        self._spread[name] = needs
        options = actor_options(needs) | {"scheduling_strategy": "SPREAD"}
        return self.start(name, SpreadTool, run, service, restarts=True, **options)

    def _start_generator(self, name: str) -> ActorHandle[Generator]:
        options = actor_options(self.layout.generator) | unqueued(Generator)
        if self._recipe.generator.engine == "torch":
            options["runtime_env"] = keep_freed_memory(self.layout)
        return self.job.start(name, Generator, name, self.layout, self._links, **options)

    async def _watch(self, role: str, actor: ActorHandle[Any]) -> None:
        silence_s, timeout_s = self._recipe.cluster.silence_s, self._recipe.run.timeout_s
        if role in self._spread:
            placing = partial(self._until_placed, self._spread[role], actor)
            await keep_alive(role, actor, silence_s, timeout_s, self.job.display.note, placing)
        if role in self._restarting:
            await self.job.keep_alive(role, actor)
        await self.within(f"{role} to start", actor.__ray_ready__.remote())
        await watch(role, actor, silence_s)

    async def _until_placed(self, needs: Role, tool: ActorHandle[SpreadTool]) -> None:
        """Wait until a tool has a node, and raise if it finds none in time or cannot run there."""
        seconds = self._recipe.cluster.placement_s
        try:
            await asyncio.wait_for(tool.check.options(max_task_retries=-1).remote(), seconds)
        except TimeoutError:
            raise placement_error(needs, seconds) from None
