"""Evaluates each pinned version of the weights on the held-out questions, with the pool's generators."""

import asyncio
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.actor import ActorHandle

from actors.driver.roles import Roles
from actors.runtime.failures import is_death
from actors.runtime.waiting import timeout_error
from actors.workers.events import Pinned
from actors.workers.queue import Queue
from actors.workers.weights import WeightStore
from raypipe.evaluation.predictions import Prediction
from raypipe.flow.evaluation import Assignment, EvaluationQueue
from raypipe.launch.inputs import Inputs
from raypipe.launch.record import RunRecord
from raypipe.problem import Problem
from raypipe.tasks.families import make_task

_POLL_S = 0.2


class Evaluator:
    """The driver's loop that evaluates pinned weights during training, and records the results."""

    def __init__(self, inputs: Inputs, roles: Roles, record: RunRecord) -> None:
        self._splits, self._roles, self._record = inputs.held_out, roles, record
        self._display, self._task = roles.job.display, inputs.task
        self.pinned: asyncio.Queue[Pinned | None] = asyncio.Queue()  # None ends `run`.
        self.newest_step = 0
        self._spent_s = 0.0
        self._since: float | None = None

    async def run(self, store: ActorHandle[WeightStore], queue: ActorHandle[Queue]) -> None:
        """Evaluate and then unpin each version that arrives in `pinned`."""
        while (pinned := await self.pinned.get()) is not None:
            step = pinned.step
            # After a resume, some splits have been evaluated already.
            known = {
                split: self._record.predictions(split, step)
                for split in self._splits
                if split in pinned.splits
            }
            known |= await self._evaluate(
                store, step, [split for split, found in known.items() if found is None]
            )
            validation = known.get("validation")
            if validation and (correctness := self._task.correctness(validation)) is not None:
                await self._update_stage(queue, step, correctness)
            await self._roles.within("the weight store", store.unpin.remote(step))

    def take_seconds(self) -> float:
        """Return how long evaluation has been running since the last call."""
        seconds, self._spent_s = self._spent_s, 0.0
        if self._since is not None:
            now = time.monotonic()
            seconds, self._since = seconds + now - self._since, now
        return seconds

    def _choose_generators(self, step: int, ready: list[str]) -> list[str]:
        """Return the generators that evaluate `step`: all, or half if the rest can feed the learner.

        The rest could not if another evaluation waits, or is due at once, or if training is over.
        """
        is_next_due = not self.pinned.empty() or self._roles.layout.recipe.eval.due(step + 1)
        return ready if self.newest_step <= step or is_next_due else ready[: (len(ready) + 1) // 2]

    async def _evaluate(
        self, store: ActorHandle[WeightStore], step: int, splits: list[str]
    ) -> dict[str, list[Prediction]]:
        await self._roles.job.until_served()
        self._since = time.monotonic()
        problems = [problem for split in splits for problem in self._splits[split]]
        choose = partial(self._choose_generators, step)

        def show(done: int) -> None:
            self._display.progress(f"Evaluating step {step}: {done}/{len(problems)} questions")

        predictions = await ask_generators(
            self._roles, step, problems, choose, lambda names: store.reserve.remote(step, names), show
        )
        self._spent_s, self._since = self.take_seconds(), None
        if judge := self._roles.job.served.get("llm_judge"):
            self._display.progress(f"Judging the answers of step {step}")
            predictions = await self._task.judge(judge, predictions)
        self._display.progress("")
        found = {}
        for split in splits:
            count = len(self._splits[split])
            found[split], predictions = predictions[:count], predictions[count:]
            values = self._record.add_evaluation(split, step, found[split])
            self._display.evaluation(split, step, values, self._task.metrics)
        return found

    async def _update_stage(self, queue: ActorHandle[Queue], step: int, correctness: float) -> None:
        """Send a validation score to the queue, which decides when BAPO's plateau stage starts."""
        start: int | None = await self._roles.within("the queue", queue.validated.remote(step, correctness))
        if start and "first_plateau_step" not in self._record.summary:
            self._record.summary["first_plateau_step"] = start
            self._display.note(f"Validation has stopped improving: the plateau stage starts at step {start}.")
        self._record.log(step, {"validation/correctness": correctness})


async def ask_generators(
    roles: Roles,
    version: int,
    problems: list[Problem],
    choose: Callable[[list[str]], list[str]] = list,
    reserve: Callable[[list[str]], object] = list,
    show: Callable[[int], object] = int,
) -> list[Prediction]:
    """Return a prediction for each problem, in order, from one version of the weights.

    `choose` picks among the ready generators. `reserve` is told which must stay at that version.
    `show` is told how many problems are answered.
    """
    pool, recipe, what = roles.pool, roles.layout.recipe, f"the evaluation of step {version}"
    concurrency = recipe.eval.concurrency or recipe.generator.max_groups
    queue = EvaluationQueue(len(problems), concurrency, max(1, pool.state.size))
    predictions: dict[int, Prediction] = {}
    running: dict[asyncio.Future[list[Prediction]], tuple[str, Assignment]] = {}
    lost: set[str] = set()  # The pool may not know yet.
    reserved, deadline = None, time.monotonic() + recipe.run.timeout_s
    try:
        while running or not queue.is_empty:
            show(len(predictions))
            chosen = choose([name for name in pool.state.ready if name not in lost])
            for name, each in queue.deal(chosen):
                method: Any = pool.actor(name).evaluate.options(name=f"evaluate step {version}")
                call = method.remote(version, [problems[row] for row in each.rows], each.is_suspect)
                running[asyncio.ensure_future(call)] = name, each
            if (staying := [] if queue.is_empty else chosen) != reserved and (chosen or queue.is_empty):
                reserve(reserved := staying)
            # Look again soon even if no chunk ends, since the pool or the choice may have changed.
            await asyncio.wait(running or [asyncio.Future()], timeout=_POLL_S, return_when=FIRST_COMPLETED)
            for call in [call for call in running if call.done()]:
                name, each = running.pop(call)
                if (error := call.exception()) is None:
                    predictions.update(zip(each.rows, call.result(), strict=True))
                    pool.state.made_progress()
                    deadline = time.monotonic() + recipe.run.timeout_s
                elif is_death(error):
                    lost.add(name)
                else:
                    raise error
                if not queue.returned(name, each, has_crashed=error is not None) and error:
                    reason = "it killed each generator that took it"
                    predictions[each.rows[0]] = make_task(recipe).failed(problems[each.rows[0]], reason)
            if time.monotonic() > deadline:
                raise timeout_error(what, recipe.run.timeout_s)
    finally:
        for call in running:
            call.cancel()
    return [predictions[row] for row in range(len(problems))]
