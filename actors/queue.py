"""The queue: hands out problems, and owns the scored groups until they are trained."""

import time
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray

from actors.waiting import Changes
from raypipe.config.recipe import FlowConfig
from raypipe.data.problem import Problem
from raypipe.flow.admission import Admission, Lease
from raypipe.flow.ledger import State
from raypipe.flow.order import Order


@dataclass(frozen=True)
class Work:
    lease: Lease
    problem: Problem
    epoch: int


@dataclass(frozen=True)
class Queued:
    table: ray.ObjectRef
    seconds: dict[str, float]  # spent in each stage


class Queue:
    def __init__(
        self, problems: list[Problem], config: FlowConfig, steps: int, epochs: int | None, seed: int
    ) -> None:
        self._order = Order(problems, seed)
        self._admission = Admission(config, steps, epochs and epochs * len(problems))
        self._groups: dict[int, Queued] = {}
        self._changes = Changes()

    async def lease(self, most: int, seconds: float) -> list[Work]:
        def take() -> list[Work] | None:
            work: list[Work] = []
            while len(work) < most and (lease := self._admission.lease(time.monotonic())):
                work.append(Work(lease, *self._order[lease.ticket]))
            return work or None

        return await self._changes.until(take, seconds) or []

    async def submit(
        self, lease: Lease, table: pa.Table, oldest_version: int, seconds: dict[str, float]
    ) -> None:
        if self._admission.complete(lease, oldest_version, table.nbytes):
            self._groups[lease.ticket] = Queued(ray.put(table), seconds)
            self._changes.announce()

    async def fail(self, lease: Lease, reason: str, retry: bool) -> None:
        problem, _ = self._order[lease.ticket]
        print(f"Problem {problem.id} of {problem.dataset}, attempt {lease.attempt}: {reason}")
        self._admission.fail(lease, reason, retry)
        self._changes.announce()

    async def batch(self, seconds: float) -> list[Queued] | None:
        """As `Admission.batch`. Leases expire here, so call it again and again with a short wait."""

        def assemble() -> list[int] | None:
            before = self._admission.counts.total()
            self._admission.expire(time.monotonic())
            tickets = self._admission.batch()
            if self._admission.counts.total() != before:
                self._changes.announce()
            return tickets

        tickets = await self._changes.until(assemble, seconds)
        return None if tickets is None else [self._groups[ticket] for ticket in tickets]

    async def advance(self) -> dict[str, int]:
        """Returns the running counts of stale, reissued and dropped groups, and how many are ready."""
        self._admission.advance()
        ready = self._admission.ledger.having(State.READY)
        self._groups = {entry.ticket: self._groups[entry.ticket] for entry in ready}
        self._changes.announce()
        return {**self._admission.counts, "ready": len(ready)}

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
            **ledger.snapshot(),
        }
        return state, [self._groups[entry.ticket].table for entry in ledger.having(State.READY)]
