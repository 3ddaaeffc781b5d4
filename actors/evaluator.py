"""Evaluates each pinned version of the weights on the held-out questions, with the pool's generators."""

import asyncio
import time
from typing import Any

from actors.events import Pinned
from actors.roles import Roles
from raypipe.agent import together
from raypipe.config.recipe import SearchRewardConfig
from raypipe.data.problem import Problem
from raypipe.evaluation.metrics import mean_correctness
from raypipe.evaluation.predictions import Prediction, judge_all
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.record import RunRecord


class Evaluator:
    def __init__(self, inputs: Inputs, roles: Roles, record: RunRecord, display: Display) -> None:
        self._splits, self._roles, self._record, self._display = inputs.held_out, roles, record, display
        self._reward = inputs.recipe.reward
        self.pinned: asyncio.Queue[Pinned | None] = asyncio.Queue()  # None ends it.
        self._spent_s = 0.0
        self._since: float | None = None

    async def run(self, store: Any, queue: Any) -> None:
        while (pinned := await self.pinned.get()) is not None:
            step = pinned.step
            splits = {split: problems for split, problems in self._splits.items() if split in pinned.splits}
            if "test" in splits:
                self._display.status(f"Evaluating step {step}")
            self._since = time.monotonic()
            predictions = await ask_generators(
                self._roles, step, [p for each in splits.values() for p in each]
            )
            self._spent_s, self._since = self.take_seconds(), None
            await self._roles.within("the weight store", store.unpin.remote(step))
            if judge := (await self._roles.connected()).judge:
                predictions = await judge_all(judge, predictions)
            for split, problems in splits.items():
                own, predictions = predictions[: len(problems)], predictions[len(problems) :]
                self._display.evaluation(split, step, self._record.add_evaluation(split, step, own))
                if split == "validation" and isinstance(self._reward, SearchRewardConfig):
                    await self._steer(queue, step, mean_correctness(own, self._reward.metric))

    def take_seconds(self) -> float:
        """How long it has held the generators since the last call."""
        seconds, self._spent_s = self._spent_s, 0.0
        if self._since is not None:
            now = time.monotonic()
            seconds, self._since = seconds + now - self._since, now
        return seconds

    async def _steer(self, queue: Any, step: int, correctness: float) -> None:
        first = await self._roles.within("the queue", queue.validated.remote(step, correctness))
        if first and "first_plateau_step" not in self._record.summary:
            self._record.summary["first_plateau_step"] = first
            self._display.note(f"Validation has stopped improving: the plateau stage starts at step {first}.")
        self._record.log(step, {"validation/correctness": correctness})


async def ask_generators(roles: Roles, version: int, problems: list[Problem]) -> list[Prediction]:
    predictions: list[Prediction] = []
    while left := problems[len(predictions) :]:
        generators = await roles.pool.some()
        size = -(-len(left) // len(generators))
        if roles.pool.starting:  # Only a part for now, so that those can take their share of the rest.
            size = min(size, 4 * roles.layout.recipe.generator.max_groups)
        calls = [
            generator.evaluate.options(name=f"evaluate step {version}").remote(version, share)
            for number, generator in enumerate(generators)
            if (share := left[number * size : (number + 1) * size])
        ]
        for share in await roles.within(f"the evaluation of step {version}", together(calls)):
            predictions += share
    return predictions
