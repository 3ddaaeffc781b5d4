"""The driver's part: starts every role, watches over them, and frees what it started."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve
from ray.util.queue import Queue as Mailbox

from actors.cluster import is_local
from actors.evaluator import Evaluator
from actors.events import Finished, GeneratorLinks, LearnerLinks, Pinned, Placed, Status, Stepped
from actors.generator import Generator
from actors.host import Host
from actors.interruption import Interruption
from actors.judge import Judge
from actors.metrics import Metrics
from actors.placement import actor_options, beside_the_driver, keep_freed_memory, unplaced
from actors.pool import GeneratorPool
from actors.queue import Queue
from actors.retriever import start_retriever
from actors.tools import SearchTool
from actors.trainer import fit
from actors.waiting import within
from actors.weights import WeightStore
from raypipe.agent import together
from raypipe.flow.scaling import PoolScaler
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.layout import check_installed, lay_out
from raypipe.runs.record import RunRecord

_HEALTH_S = 2.0


class Pipeline:
    def __init__(self, inputs: Inputs, record: RunRecord, display: Display, owns_cluster: bool) -> None:
        self._inputs, self._record, self._display = inputs, record, display
        self._layout = lay_out(inputs.recipe, ray.cluster_resources(), can_grow=not is_local())
        check_installed(self._layout)
        recipe = self._recipe = self._layout.recipe
        self._name = record.summary["ray_name"]
        self._actors: dict[str, Any] = {}
        self._owns_cluster = owns_cluster
        self._metrics = Metrics(self._name)
        role, deadlines = self._layout.generator, (recipe.cluster.placement_s, recipe.run.timeout_s)
        self._pool = GeneratorPool(role, self._start_generator, display.note, self._metrics, *deadlines)
        self._scaler = PoolScaler(role.fewest, role.most, recipe.cluster.scale_s)
        self._unplaced = {role.name: role for role in (self._layout.learner, self._layout.retriever)}
        self._evaluator = Evaluator(inputs, self._pool, record, display)

    def run(self, interruption: Interruption) -> bool:
        """False if it was interrupted. Raises the first failure of any role."""
        try:
            return asyncio.run(self._run(interruption))
        finally:
            self._pool.close()
            for actor in self._actors.values():
                ray.kill(actor)
            if "host" in self._actors and not self._owns_cluster:
                self._remove_retriever(waits=not interruption.is_requested)

    def _remove_retriever(self, waits: bool) -> None:
        """`ray job stop` leaves only seconds, so then there is no waiting."""
        try:
            serve.delete(self._name, _blocking=waits)
        except Exception as error:  # It must not hide why the run ended.
            self._display.note(f"The Serve application {self._name} could not be deleted: {error}")

    async def _run(self, interruption: Interruption) -> bool:
        recipe, inputs, name = self._recipe, self._inputs, self._name
        self._display.note(f"{name}: the {recipe.generator.engine} engine, on {recipe.model.device}")
        self._display.status("Starting the roles, and building the index if it is new")
        events = Mailbox(actor_options=beside_the_driver() | {"name": f"{name}/events"})
        self._actors["events"] = events.actor
        host = self._start("host", Host, max_concurrency=3)  # Serve, Ray Train and the health check.
        retriever = host.call.options(name="start the retriever").remote(
            start_retriever, name, inputs.corpus, self._layout, events
        )
        run = recipe.run
        queue = self._start(
            "queue", Queue, name, inputs.train, recipe.flow, run.steps, recipe.data.epochs, run.seed
        )
        store = self._start("weights", WeightStore)
        tools = [
            self._start(f"search-{n}", SearchTool, name, recipe.tools) for n in range(recipe.tools.workers)
        ]
        judges = [
            self._start(f"judge-{n}", Judge, recipe.reward, queue) for n in range(recipe.judges.workers)
        ]
        self._links = GeneratorLinks(name, queue, store, tools, judges)
        links = LearnerLinks(name, inputs.directory.folder.location, queue, store, events)
        learner = host.call.options(name="run the learner").remote(fit, self._layout, links)

        work = asyncio.ensure_future(
            together([self._demonstrate(), self._follow(events), self._evaluator.run(store), learner])
        )
        forever = asyncio.ensure_future(
            together(
                [self._connect(tools, retriever), self._watch(), self._await_placement(), self._pool.run()]
            )
        )
        while not interruption.is_requested:
            done, _ = await asyncio.wait([work, forever], timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
            if done:
                done.pop().result()
                return True
        return False

    def _start(self, role: str, actor_class: type, *arguments: Any, **options: Any) -> Any:
        options |= beside_the_driver() | {"name": f"{self._name}/{role}"}
        self._actors[role] = ray.remote(actor_class).options(**options).remote(*arguments)
        return self._actors[role]

    def _start_generator(self, name: str) -> Any:
        role = self._layout.generator
        options = actor_options(role) | {"name": f"{self._name}/{name}"}
        if self._recipe.generator.engine == "torch":
            options["runtime_env"] = keep_freed_memory(self._layout)
        return ray.remote(Generator).options(**options).remote(name, self._layout, self._links)

    async def _await_placement(self) -> None:
        await asyncio.sleep(self._recipe.cluster.placement_s)
        for role in self._unplaced.values():
            raise unplaced(role, self._recipe.cluster.placement_s)

    async def _demonstrate(self) -> None:
        config, inputs = self._recipe.warm_start, self._inputs
        if config is not None:
            problems = [] if inputs.scripts else inputs.train
            generator, *_ = await self._pool.some()
            episodes = generator.demonstrate.remote(inputs.scripts, problems, config.demonstrations)
            await self._within("the demonstrations", self._links.queue.keep_demonstrations.remote(episodes))

    async def _connect(self, tools: Sequence[Any], starting: ray.ObjectRef) -> None:
        retriever = await self._within("the retriever to start", starting)
        await self._within("the search tools", together(tool.connect.remote(retriever) for tool in tools))
        self._pool.may_sample.set()

    async def _watch(self) -> None:
        """Notices the death of an actor that nobody happens to be calling."""
        while True:
            await together(
                self._within(f"the role {role}", actor.__ray_ready__.remote())
                for role, actor in self._actors.items()
            )
            await asyncio.sleep(_HEALTH_S)

    async def _follow(self, events: Mailbox) -> None:
        while True:
            # Twice the limit, so that a learner which is itself waiting says first what for.
            event = await within(2 * self._recipe.run.timeout_s, "word from the learner", events.get_async())
            match event:
                case Placed(role):
                    self._unplaced.pop(role, None)
                case Status(text):
                    self._display.status(text)
                case Stepped(0, metrics):
                    self._record.add_step(0, metrics)
                case Stepped(step, metrics):
                    self._stepped(step, metrics)
                    await self._note_drops()
                case Pinned(step):
                    self._evaluator.pinned.put_nowait(step)
                case Finished():
                    await self._note_drops()
                    self._evaluator.pinned.put_nowait(None)
                    return

    def _stepped(self, step: int, metrics: dict[str, float]) -> None:
        ready, starting = len(self._pool.ready), len(self._pool.starting)
        metrics = metrics | {"time/evaluating_s": self._evaluator.take_seconds(), "flow/generators": ready}
        self._metrics.step(step, metrics)
        self._record.add_step(step, metrics)
        self._display.step(step, metrics)
        if step == 1 or metrics["time/evaluating_s"] > 0.1 * metrics["time/step_s"]:
            return  # Its waits say nothing about the size of the pool.
        seconds = metrics["time/step_s"], metrics["time/wait_s"], metrics["time/held_back_s"]
        size = self._scaler.size_after(*seconds, ready=ready, starting=starting)
        if size != ready + starting:
            self._display.note(f"Generators: {ready + starting} -> {size}")
            self._pool.resize(size)

    async def _note_drops(self) -> None:
        _, dropped = await self._within("the queue", self._actors["queue"].trouble.remote())
        for reason in dropped.keys() - self._record.summary["dropped"].keys():
            self._display.note(f"A problem was dropped because {reason}. run.log names each one.")
        self._record.summary["dropped"] = dropped

    async def _within(self, what: str, work: Any) -> Any:
        return await within(self._recipe.run.timeout_s, what, work)
