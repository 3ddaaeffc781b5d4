"""The roles that every job with an agent needs: it starts them, watches over them, and frees them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.util.queue import Queue as Mailbox

from actors.cluster import is_local
from actors.events import Event, GeneratorLinks, Placed
from actors.generator import Generator
from actors.host import Host
from actors.interruption import Interruption
from actors.llm_judge import ask_llm_judge, judge_application
from actors.metrics import Metrics
from actors.placement import actor_options, beside_the_driver, keep_freed_memory, unplaced
from actors.pool import GeneratorPool
from actors.retriever import retriever_application
from actors.reward_model import ask_reward_model, reward_application
from actors.serving import deploy
from actors.tools import CodeTool, SearchTool
from actors.waiting import first_of, within
from raypipe.agent import together
from raypipe.method import Scorers
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.layout import check_installed, lay_out

_HEALTH_S = 2.0


class Roles:
    def __init__(self, inputs: Inputs, name: str, display: Display, owns_cluster: bool) -> None:
        trains = bool(inputs.train)
        self.layout = lay_out(inputs.recipe, ray.cluster_resources(), not is_local(), trains)
        check_installed(self.layout)
        recipe = self._recipe = self.layout.recipe
        self.name, self.metrics = name, Metrics(name)
        self._corpus, self._display, self._owns_cluster = inputs.corpus, display, owns_cluster
        deadlines = recipe.cluster.placement_s, recipe.run.timeout_s
        self.pool = GeneratorPool(
            self.layout.generator, self._start_generator, display.note, self.metrics, *deadlines
        )
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self._actors: dict[str, Any] = {}
        self._applications: list[str] = []
        placed_later = (self.layout.learner, self.layout.retriever, self.layout.scorer)
        self._unplaced = {role.name: role for role in placed_later if role and role.fewest}

    def run(self, work: Callable[[], Awaitable[Any]], interruption: Interruption) -> bool:
        """False if it was interrupted. Raises the first failure of any role."""
        try:
            return asyncio.run(self._run(work, interruption))
        finally:
            self.pool.close()
            for actor in self._actors.values():
                ray.kill(actor)
            for application in () if self._owns_cluster else self._applications:
                try:  # `ray job stop` leaves only seconds, so then there is no waiting.
                    serve.delete(application, _blocking=not interruption.is_requested)
                except Exception as error:  # It must not hide why the run ended.
                    self._display.note(f"The Serve application {application} could not be deleted: {error}")

    def start(self, role: str, actor_class: type, *arguments: Any, **options: Any) -> Any:
        options |= beside_the_driver() | {"name": f"{self.name}/{role}"}
        self._actors[role] = ray.remote(actor_class).options(**options).remote(*arguments)
        return self._actors[role]

    def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> ray.ObjectRef:
        """For a call that blocks."""
        return self._actors["host"].call.options(name=what).remote(function, *arguments)

    async def generate(self, store: Any = None, queue: Any = None, judges: Sequence[Any] = ()) -> None:
        """Starts the generators, and goes on until one fails."""
        self._links = GeneratorLinks(self.name, self._tools, store, queue, judges)
        await self.pool.run()

    async def connected(self) -> Scorers:
        """Waits until the tools and the served models answer."""
        return await asyncio.shield(self._connection)

    async def within(self, what: str, work: Any) -> Any:
        return await within(self._recipe.run.timeout_s, what, work)

    async def _run(self, work: Callable[[], Awaitable[Any]], interruption: Interruption) -> bool:
        recipe = self._recipe
        self._display.note(f"{self.name}: the {recipe.generator.engine} engine, on {recipe.model.device}")
        self._display.status(
            "Starting the roles" + ", and building the index if it is new" * bool(recipe.index)
        )
        self.mailbox = Mailbox(actor_options=beside_the_driver() | {"name": f"{self.name}/events"})
        self._actors["events"] = self.mailbox.actor
        self.start("host", Host, max_concurrency=3)  # Ray Serve, Ray Train and the health check.
        self._tools = [
            self._start_tool(number) for number in range(recipe.tools.workers * (recipe.env.kind != "plugin"))
        ]
        self._connection = asyncio.ensure_future(self._connect())
        ending = first_of(work(), together([self._connection, self._watch(), self._listen(), self._place()]))
        task = asyncio.ensure_future(ending)
        while not interruption.is_requested:
            await asyncio.wait([task], timeout=0.2)
            if task.done():
                task.result()
                return True
        return False

    def _start_generator(self, name: str) -> Any:
        options = actor_options(self.layout.generator) | {"name": f"{self.name}/{name}"}
        if self._recipe.generator.engine == "torch":
            options["runtime_env"] = keep_freed_memory(self.layout)
        return ray.remote(Generator).options(**options).remote(name, self.layout, self._links)

    def _start_tool(self, number: int) -> Any:
        recipe = self._recipe
        if recipe.is_code:
            return self.start(f"sandbox-{number}", CodeTool, self.name, recipe.sandbox, recipe.tools)
        return self.start(f"search-{number}", SearchTool, self.name, recipe.retriever, recipe.tools)

    async def _connect(self) -> Scorers:
        layout, seconds, applications = self.layout, self._recipe.run.timeout_s, []
        if layout.retriever:
            applications.append(retriever_application(self.name, self._corpus, layout, self.mailbox))
        if layout.scorer:
            make = judge_application if self._recipe.llm_judge else reward_application
            applications.append(make(f"{self.name}-scorer", layout, self.mailbox))
        if not applications:
            return Scorers()
        self._applications = [each.name for each in applications]
        what = " and ".join(f"the {each.role.name}" for each in applications)
        handles = await self.within(f"{what} to start", self.call(f"start {what}", deploy, applications))
        if layout.retriever:
            await self.within(
                "the search tools", together(tool.connect.remote(handles[0]) for tool in self._tools)
            )
        if self._recipe.llm_judge:
            return Scorers(judge=partial(ask_llm_judge, handles[-1], seconds))
        return Scorers(estimate=partial(ask_reward_model, handles[-1], seconds) if layout.scorer else None)

    async def _listen(self) -> None:
        while True:
            match await self.mailbox.get_async():
                case Placed(role):
                    self._unplaced.pop(role, None)
                case event:
                    self.events.put_nowait(event)

    async def _place(self) -> None:
        await asyncio.sleep(self._recipe.cluster.placement_s)
        for role in self._unplaced.values():
            raise unplaced(role, self._recipe.cluster.placement_s)

    async def _watch(self) -> None:
        """Notices the death of an actor that nobody happens to be calling."""
        while True:
            await together(
                [
                    self.within(f"the role {role}", actor.__ray_ready__.remote())
                    for role, actor in self._actors.items()
                ]
            )
            await asyncio.sleep(_HEALTH_S)
