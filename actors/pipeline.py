"""The driver's part: starts every role, watches over them, evaluates, and frees what it started."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray import serve
from ray.util.queue import Queue as Mailbox

from actors.cluster import is_local
from actors.events import Finished, LearnerLinks, Pinned, Status, Stepped
from actors.generator import Generator
from actors.host import Host
from actors.interruption import Interruption
from actors.judge import Judge
from actors.queue import Queue
from actors.resources import share_out
from actors.retriever import start_retriever
from actors.tools import SearchTool
from actors.trainer import fit
from actors.waiting import within
from actors.weights import WeightStore
from raypipe.agent import together
from raypipe.data.problem import Problem
from raypipe.evaluation.predictions import Prediction
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.record import RunRecord
from raypipe.storage import home

_HEALTH_S = 2.0


class Pipeline:
    def __init__(self, inputs: Inputs, record: RunRecord, display: Display, owns_cluster: bool) -> None:
        self._inputs, self._record, self._display = inputs, record, display
        self._recipe = inputs.recipe
        self._name = f"raypipe-{secrets.token_hex(4)}"
        self._actors: dict[str, Any] = {}
        self._owns_cluster = owns_cluster
        self._evaluated_s = 0.0
        self._evaluating_since: float | None = None

    def run(self, interruption: Interruption) -> bool:
        """False if it was interrupted. Raises the first failure of any role."""
        try:
            return asyncio.run(self._run(interruption))
        finally:
            for actor in self._actors.values():
                ray.kill(actor)
            if "host" in self._actors and not self._owns_cluster:
                self._remove_retriever()

    def _remove_retriever(self) -> None:
        """Serve's applications outlive their job."""
        try:
            serve.delete(self._name)
        except Exception as error:  # It must not hide why the run ended.
            self._display.note(f"The Serve application {self._name} could not be deleted: {error}")

    async def _run(self, interruption: Interruption) -> bool:
        recipe, inputs = self._recipe, self._inputs
        for_generator, for_learner = share_out(recipe, ray.cluster_resources())
        self._display.status("Starting the roles, and building the index if it is new")
        host = self._start("host", Host, max_concurrency=3)  # Serve, Ray Train and the health check.
        indexes = home() / "indexes"
        retriever = host.call.remote(start_retriever, self._name, inputs.corpus, recipe.retriever, indexes)
        run = recipe.run
        queue = self._start(
            "queue", Queue, inputs.train, recipe.flow, run.steps, recipe.data.epochs, run.seed
        )
        self._store = self._start("weights", WeightStore)
        tools = [self._start(f"search-{n}", SearchTool, recipe.tools) for n in range(recipe.tools.workers)]
        judges = [
            self._start(f"judge-{n}", Judge, recipe.reward, queue) for n in range(recipe.judges.workers)
        ]
        links = (recipe, for_generator.threads, queue, self._store, tools, judges)
        needs = {
            "num_cpus": for_generator.cpus,
            "num_gpus": for_generator.gpus,
            "runtime_env": for_generator.runtime_env,
        }
        self._generators = [
            self._start(f"generator-{n}", Generator, *links, **needs) for n in range(recipe.generator.workers)
        ]
        events = Mailbox(actor_options={"num_cpus": 0})
        self._actors["events"] = events.actor
        watched = dict(self._actors)
        learner_links = LearnerLinks(
            inputs.directory.folder.location, queue, self._store, events, self._demonstrations()
        )
        learner = host.call.remote(fit, self._name, recipe, learner_links, for_learner, is_local())

        pinned: asyncio.Queue[int | None] = asyncio.Queue()
        work = asyncio.ensure_future(
            together([self._follow(events, pinned), self._evaluate(pinned), learner])
        )
        sampling = [generator.run.remote() for generator in self._generators]
        forever = asyncio.ensure_future(
            together([self._connect(tools, retriever), self._watch(watched), *sampling])
        )
        while not interruption.is_requested:
            done, _ = await asyncio.wait([work, forever], timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
            if done:
                done.pop().result()
                return True
        return False

    def _start(self, role: str, actor_class: type, *arguments: Any, **options: Any) -> Any:
        options = {"name": f"{self._name}/{role}", "num_cpus": 0} | options
        self._actors[role] = ray.remote(actor_class).options(**options).remote(*arguments)
        return self._actors[role]

    def _demonstrations(self) -> ray.ObjectRef | None:
        config, inputs = self._recipe.warm_start, self._inputs
        if config is None:
            return None
        problems = [] if inputs.scripts else inputs.train
        return self._generators[0].demonstrate.remote(inputs.scripts, problems, config.demonstrations)

    async def _connect(self, tools: Sequence[Any], starting: ray.ObjectRef) -> None:
        retriever = await self._within("the retriever to start", starting)
        await self._within("the search tools", together(tool.connect.remote(retriever) for tool in tools))

    async def _watch(self, actors: dict[str, Any]) -> None:
        """Notices the death of an actor that nobody happens to be calling."""
        while True:
            await together(
                self._within(f"the role {role}", actor.__ray_ready__.remote())
                for role, actor in actors.items()
            )
            await asyncio.sleep(_HEALTH_S)

    async def _follow(self, events: Mailbox, pinned: asyncio.Queue[int | None]) -> None:
        accounted = 0.0
        while True:
            # Twice the limit, so that a learner which is itself waiting says first what for.
            event = await within(2 * self._recipe.run.timeout_s, "word from the learner", events.get_async())
            match event:
                case Status(text):
                    self._display.status(text)
                case Stepped(0, metrics):
                    self._record.add_step(0, metrics)
                case Stepped(step, metrics):
                    evaluating = self._evaluating_s() - accounted
                    accounted += evaluating
                    metrics = metrics | {"time/evaluating_s": evaluating}
                    self._record.add_step(step, metrics)
                    self._display.step(step, metrics)
                    await self._note_drops()
                case Pinned(step):
                    pinned.put_nowait(step)
                case Finished():
                    await self._note_drops()
                    pinned.put_nowait(None)
                    return

    async def _note_drops(self) -> None:
        _, dropped = await self._within("the queue", self._actors["queue"].trouble.remote())
        for reason in dropped.keys() - self._record.summary["dropped"].keys():
            self._display.note(f"A problem was dropped because {reason}. run.log names each one.")
        self._record.summary["dropped"] = dropped

    async def _evaluate(self, pinned: asyncio.Queue[int | None]) -> None:
        while (step := await pinned.get()) is not None:
            splits = self._inputs.held_out
            if splits:
                self._display.status(f"Evaluating step {step}")
            self._evaluating_since = time.monotonic()
            predictions = await self._predict(
                step, [problem for problems in splits.values() for problem in problems]
            )
            self._evaluated_s, self._evaluating_since = self._evaluating_s(), None
            await self._within("the weight store", self._store.unpin.remote(step))
            for split, problems in splits.items():
                figures = self._record.add_evaluation(split, step, predictions[: len(problems)])
                self._display.evaluation(split, step, figures)
                del predictions[: len(problems)]

    async def _predict(self, step: int, problems: list[Problem]) -> list[Prediction]:
        size = -(-len(problems) // len(self._generators))
        calls = (
            generator.evaluate.remote(step, share)
            for number, generator in enumerate(self._generators)
            if (share := problems[number * size : (number + 1) * size])
        )
        shares = await self._within(f"the evaluation of step {step}", together(calls))
        return [prediction for share in shares for prediction in share]

    def _evaluating_s(self) -> float:
        since = self._evaluating_since
        return self._evaluated_s + (0.0 if since is None else time.monotonic() - since)

    async def _within(self, what: str, work: Any) -> Any:
        return await within(self._recipe.run.timeout_s, what, work)
