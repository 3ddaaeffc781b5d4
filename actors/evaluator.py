"""Evaluates each pinned version of the weights on the held-out questions, with the pool's generators."""

import asyncio
import time
from typing import Any

from actors.pool import GeneratorPool
from actors.waiting import within
from raypipe.agent import together
from raypipe.data.problem import Problem
from raypipe.evaluation.predictions import Prediction
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs
from raypipe.runs.record import RunRecord


class Evaluator:
    def __init__(self, inputs: Inputs, pool: GeneratorPool, record: RunRecord, display: Display) -> None:
        self._splits, self._pool, self._record, self._display = inputs.held_out, pool, record, display
        self._timeout_s = inputs.recipe.run.timeout_s
        self._part = 4 * inputs.recipe.generator.max_groups
        self.pinned: asyncio.Queue[int | None] = asyncio.Queue()  # None ends it.
        self._spent_s = 0.0
        self._since: float | None = None

    async def run(self, store: Any) -> None:
        while (step := await self.pinned.get()) is not None:
            if self._splits:
                self._display.status(f"Evaluating step {step}")
            self._since = time.monotonic()
            predictions = await self._predict(
                step, [each for split in self._splits.values() for each in split]
            )
            self._spent_s, self._since = self.take_seconds(), None
            await within(self._timeout_s, "the weight store", store.unpin.remote(step))
            for split, problems in self._splits.items():
                figures = self._record.add_evaluation(split, step, predictions[: len(problems)])
                self._display.evaluation(split, step, figures)
                del predictions[: len(problems)]

    def take_seconds(self) -> float:
        """How long it has held the generators since the last call."""
        seconds, self._spent_s = self._spent_s, 0.0
        if self._since is not None:
            now = time.monotonic()
            seconds, self._since = seconds + now - self._since, now
        return seconds

    async def _predict(self, step: int, problems: list[Problem]) -> list[Prediction]:
        predictions: list[Prediction] = []
        while left := problems[len(predictions) :]:
            generators = await self._pool.some()
            size = -(-len(left) // len(generators))
            if self._pool.starting:  # Only a part for now, so that those can take their share of the rest.
                size = min(size, self._part)
            calls = [
                generator.evaluate.options(name=f"evaluate step {step}").remote(step, share)
                for number, generator in enumerate(generators)
                if (share := left[number * size : (number + 1) * size])
            ]
            for share in await within(self._timeout_s, f"the evaluation of step {step}", together(calls)):
                predictions += share
        return predictions
