"""The queue: hands out problems, and owns the scored groups until they are trained."""

import time
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import ray

from actors.metrics import Metrics
from actors.waiting import Changes
from raypipe.config.recipe import Recipe
from raypipe.data.problem import Problem
from raypipe.flow.admission import Admission, Lease, Result
from raypipe.flow.ledger import State
from raypipe.flow.order import Order
from raypipe.flow.scaling import FairShare
from raypipe.flow.stage import Stage
from raypipe.tree import Node


@dataclass(frozen=True)
class Work:
    lease: Lease
    problem: Problem
    epoch: int


@dataclass(frozen=True)
class Queued:
    table: ray.ObjectRef
    seconds: dict[str, float]  # spent in each stage


@dataclass(frozen=True)
class Batch:
    groups: list[Queued]  # Empty once the work is over.
    is_plateau: bool


class Queue:
    def __init__(self, run: str, problems: list[Problem], recipe: Recipe) -> None:
        self._order = Order(problems, recipe.run.seed)
        tickets = recipe.data.epochs and recipe.data.epochs * len(problems)
        self._admission = Admission(recipe.flow, recipe.run.steps, tickets, Stage.of(recipe))
        self._groups: dict[int, Queued] = {}
        self._changes, self._shares, self._metrics = Changes(), FairShare(), Metrics(run)
        self._demonstrations: list[list[Node]] | None = None
        self._held_back_s = 0.0
        self._held_back_since: float | None = None

    async def keep_demonstrations(self, episodes: list[list[Node]]) -> None:
        self._demonstrations = episodes
        self._changes.announce()

    async def demonstrations(self) -> list[list[Node]] | None:
        """Waits for them: the learner may be up before any generator."""
        return await self._changes.until(lambda: self._demonstrations, seconds=None)

    async def lease(self, generator: str, held: int, most: int, seconds: float) -> list[Work]:
        """For a generator that is growing `held` groups, and has room for `most` more."""

        def take() -> list[Work] | None:
            now, work = time.monotonic(), []
            for _ in range(min(most, self._shares.allowance(generator, self._admission.available(), now))):
                if lease := self._admission.lease(now):
                    work.append(Work(lease, *self._order[lease.ticket]))
            return work or None

        self._shares.asks(generator, held, time.monotonic())
        if work := await self._changes.until(take, seconds):
            self._shares.asks(generator, held + len(work), time.monotonic())
            self._changed()
        return work or []

    async def submit(self, lease: Lease, table: pa.Table, result: Result, seconds: dict[str, float]) -> None:
        if self._admission.complete(lease, result):
            self._groups[lease.ticket] = Queued(ray.put(table), seconds)
            self._changed()

    async def fail(self, lease: Lease, reason: str, retry: bool, is_unscored: bool) -> None:
        problem, _ = self._order[lease.ticket]
        print(f"Problem {problem.id} of {problem.dataset}, attempt {lease.attempt}: {reason}")
        self._admission.fail(lease, reason, retry, is_unscored)
        self._changed()

    async def validated(self, step: int, correctness: float) -> int | None:
        """Returns the first step of the plateau stage, once there is one."""
        self._admission.validated(step, correctness)
        self._changed()
        return self._admission.stage.first_plateau_step if self._admission.stage else None

    async def batch(self, seconds: float) -> Batch | None:
        """As `Admission.batch`. Leases expire here, so call it again and again with a short wait."""

        def assemble() -> list[int] | None:
            before = self._admission.counts.total()
            self._admission.expire(time.monotonic())
            tickets = self._admission.batch()
            if self._admission.counts.total() != before:
                self._changed()
            return tickets

        tickets = await self._changes.until(assemble, seconds)
        if tickets is None:
            return None
        return Batch([self._groups[ticket] for ticket in tickets], self._admission.is_plateau())

    async def advance(self) -> dict[str, float]:
        """Returns the flow's metrics for the step."""
        self._admission.advance()
        ready = self._admission.ledger.having(State.READY)
        self._groups = {entry.ticket: self._groups[entry.ticket] for entry in ready}
        self._changed()
        held_back_s, self._held_back_s = self._held_back_s, 0.0
        return {
            **{f"flow/{name}": count for name, count in self._admission.counts.items()},
            **{f"spent/{name}": count for name, count in self._admission.ledger.cost.items()},
            "flow/ready": len(ready),
            "time/held_back_s": held_back_s,
        }

    async def trouble(self) -> tuple[str | None, dict[str, int]]:
        """Why a group last failed, and how many problems have been dropped, by reason."""
        return self._admission.last_failure, dict(self._admission.ledger.drop_reasons())

    async def snapshot(self) -> tuple[dict[str, Any], list[ray.ObjectRef]]:
        """The ledger, and the groups that it calls ready."""
        ledger = self._admission.ledger
        state = {
            "version": self._admission.version,
            "order": self._order.identity,
            "counts": dict(self._admission.counts),
            "stage": self._admission.stage and asdict(self._admission.stage),
            **ledger.snapshot(),
        }
        return state, [self._groups[entry.ticket].table for entry in ledger.having(State.READY)]

    def _changed(self) -> None:
        now, states = time.monotonic(), Counter(entry.state for entry in self._admission.ledger.open.values())
        if self._held_back_since is not None:
            self._held_back_s += now - self._held_back_since
        self._held_back_since = None if states[State.LEASED] or self._admission.available() else now
        for state in (State.PENDING, State.LEASED, State.READY):
            self._metrics.set("queue_groups", states[state], state=state.value)
        self._changes.announce()
