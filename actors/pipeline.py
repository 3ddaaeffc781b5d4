"""The driver's part in training: joins the queue, the judges and the learner to the other roles."""

from collections.abc import Sequence
from typing import Any

from actors.evaluator import Evaluator
from actors.events import Finished, LearnerLinks, Pinned, Status, Stepped
from actors.judge import Judge
from actors.queue import Queue
from actors.roles import Roles
from actors.trainer import fit
from actors.waiting import first_of, within
from actors.weights import WeightStore
from raypipe.agent import together
from raypipe.flow.scaling import PoolScaler
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.record import RunRecord


class Pipeline:
    def __init__(self, inputs: Inputs, roles: Roles, record: RunRecord, display: Display) -> None:
        self._inputs, self._roles, self._record, self._display = inputs, roles, record, display
        self._recipe, self._pool = roles.layout.recipe, roles.pool
        role = roles.layout.generator
        self._scaler = PoolScaler(role.fewest, role.most, self._recipe.cluster.scale_s)
        self._evaluator = Evaluator(inputs, roles, record, display)

    async def run(self) -> None:
        recipe, roles = self._recipe, self._roles
        queue = self._queue = roles.start("queue", Queue, roles.name, self._inputs.train, recipe)
        store = roles.start("weights", WeightStore)
        judges = [
            roles.start(f"judge-{n}", Judge, recipe.reward, recipe.model.name, queue)
            for n in range(recipe.judges.workers)
        ]
        links = LearnerLinks(roles.name, self._inputs.directory.folder.location, queue, store, roles.mailbox)
        learner = roles.call("run the learner", fit, roles.layout, links)
        work = [self._connect(judges), self._demonstrate(), self._follow(), self._evaluator.run(store, queue)]
        await first_of(together([*work, learner]), roles.generate(store, queue, judges))

    async def _connect(self, judges: Sequence[Any]) -> None:
        scorers = await self._roles.connected()
        await self._roles.within("the judges", together(each.connect.remote(scorers) for each in judges))
        self._pool.may_sample.set()

    async def _demonstrate(self) -> None:
        config, inputs = self._recipe.warm_start, self._inputs
        if config is not None:
            problems = [] if inputs.scripts else inputs.train
            generator, *_ = await self._pool.some()
            episodes = generator.demonstrate.remote(inputs.scripts, problems, config)
            await self._roles.within("the demonstrations", self._queue.keep_demonstrations.remote(episodes))

    async def _follow(self) -> None:
        events = self._roles.events
        while True:
            # Twice the limit, so that a learner which is itself waiting says first what for.
            match await within(2 * self._recipe.run.timeout_s, "word from the learner", events.get()):
                case Status(text):
                    self._display.status(text)
                case Stepped(0, metrics):
                    self._record.add_step(0, metrics | {"spent/generated_tokens": 0, "spent/tool_calls": 0})
                case Stepped(step, metrics):
                    self._stepped(step, metrics)
                    await self._note_drops()
                case Pinned() as pinned:
                    self._evaluator.pinned.put_nowait(pinned)
                case Finished():
                    await self._note_drops()
                    self._evaluator.pinned.put_nowait(None)
                    return

    def _stepped(self, step: int, metrics: dict[str, float]) -> None:
        ready, starting = len(self._pool.ready), len(self._pool.starting)
        metrics = metrics | {"time/evaluating_s": self._evaluator.take_seconds(), "flow/generators": ready}
        self._roles.metrics.step(step, metrics)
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
        _, dropped = await self._roles.within("the queue", self._queue.trouble.remote())
        for reason in dropped.keys() - self._record.summary["dropped"].keys():
            self._display.note(f"A problem was dropped because {reason}. run.log names each one.")
        self._record.summary["dropped"] = dropped
