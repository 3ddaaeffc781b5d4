"""The queue: leases problems, owns scored groups until they are trained, and relays the learner's events."""

import asyncio
import time
from collections.abc import AsyncIterator, Container, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from actors.runtime.metrics import Metrics
from actors.runtime.waiting import wait_until
from actors.workers.events import Event
from raypipe.config.recipe import Recipe
from raypipe.flow.admission import Admission, Lease, Result
from raypipe.flow.ledger import State
from raypipe.flow.order import order_of
from raypipe.flow.scaling import FairShare
from raypipe.flow.selection import selection_of
from raypipe.flow.stage import Stage
from raypipe.flow.timing import Timing
from raypipe.problem import Problem
from raypipe.store.checkpoints import Checkpoint
from raypipe.store.directory import from_parquet
from raypipe.tree import Node
from raypipe.tree_arrow import to_stream

_FAIR_SHARE_WAIT_S = 0.5

Key = tuple[int, int]  # A ticket and an attempt name a group, since a ticket may be sampled again.


@dataclass(frozen=True)
class Work:
    """A leased problem, for a generator to sample."""

    lease: Lease
    problem: Problem
    epoch: int


@dataclass(frozen=True)
class Queued:
    """A scored group that waits to be trained."""

    stream: bytes  # the group, as an Arrow stream
    timing: Timing


Scored = tuple[Lease, Result, Queued]


@dataclass(frozen=True)
class Batch:
    """The groups of one training step."""

    groups: list[Key]  # Empty once the work is over.
    is_plateau: bool
    is_stopped: bool  # whether the run was asked to stop early


class Queue:
    """The actor around an Admission, between the generators, the judges, the learner and the driver."""

    def __init__(
        self,
        run: str,
        problems: list[Problem],
        recipe: Recipe,
        checkpoint: Checkpoint | None = None,
        barred: Iterable[int] = (),
    ) -> None:
        self._order = order_of(problems, recipe)
        tickets = recipe.data.epochs and recipe.data.epochs * len(problems)
        selection = selection_of(recipe, self._order)
        self._admission = Admission(recipe.flow, recipe.run.steps, tickets, Stage.of(recipe), selection)
        self._admission.bar(barred, "the learner died each time that it had the batch")
        self._groups: dict[int, Queued] = {}
        self._shares, self._metrics = FairShare(), Metrics(run)
        self._lock = asyncio.Lock()
        # Two conditions, so that the generators are woken only by changes that leave work to lease.
        self._changes, self._work_available = asyncio.Condition(self._lock), asyncio.Condition(self._lock)
        self._demonstrations: list[list[Node]] = []
        self._has_demonstrations = asyncio.Event()
        self._held_back_s = self._blocked_s = 0.0
        self._held_back_since: float | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._is_stopped = False
        if checkpoint:
            self._restore(checkpoint)

    async def keep_demonstrations(self, episodes: list[list[Node]]) -> None:
        self._demonstrations = episodes
        self._has_demonstrations.set()

    async def demonstrations(self) -> list[list[Node]]:
        """Wait for the demonstrations and return them. The learner may be up before any generator."""
        await self._has_demonstrations.wait()
        return self._demonstrations

    async def lease(self, generator: str, limit: int, seconds: float, blocked_s: float = 0.0) -> list[Work]:
        """Wait up to `seconds` for work, and lease up to `limit` problems or the generator's fair share.

        The generator was unable to sample for `blocked_s` since its last call.
        """
        self._blocked_s += blocked_s
        self._shares.asks(generator, until=time.monotonic() + seconds)
        await wait_until(self._work_available, self._admission.available, seconds)
        self._shares.asks(generator, until=time.monotonic())
        await wait_until(self._work_available, lambda: self._allowance(generator), _FAIR_SHARE_WAIT_S)
        async with self._changing(offers_more=False):
            count, now = min(limit, self._allowance(generator)), time.monotonic()
            leases = [self._admission.lease(now, generator) for _ in range(count)]
        return [Work(lease, *self._order[lease.ticket]) for lease in leases if lease]

    async def give_back(self, leases: list[Lease], stale_cost: Mapping[str, int] | None = None) -> None:
        """Take back leases that were never started, or that became too old after spending `stale_cost`."""
        async with self._changing():
            for lease in leases:
                self._admission.give_back(lease, stale_cost)

    async def submit(self, scored: list[Scored]) -> None:
        """Keep each scored group whose lease is still valid."""
        async with self._changing():
            for lease, result, queued in scored:
                is_valid = self._admission.complete(lease, result)
                if is_valid and self._admission.ledger.state(lease.ticket) is State.READY:
                    self._groups[lease.ticket] = queued

    async def spend(self, budget: Mapping[str, int]) -> None:
        """Count what an attempt cost that gave no group."""
        self._admission.ledger.cost.update(budget)

    async def fail(self, lease: Lease, reason: str, retry: bool, is_unscored: bool) -> None:
        problem, _ = self._order[lease.ticket]
        print(f"Problem {problem.id} of {problem.dataset}, attempt {lease.attempt}: {reason}")
        async with self._changing():
            self._admission.fail(lease, reason, retry, is_unscored)

    async def crash(self, lease: Lease, role: str) -> None:
        async with self._changing():
            self._admission.crash(lease, role)

    async def release(self, generator: str, has_crashed: bool = True) -> None:
        """Take back the leases of a generator that is gone, and refuse it any more."""
        async with self._changing():
            self._admission.release(generator, has_crashed)

    async def validated(self, step: int, correctness: float) -> int | None:
        """Record a validation score, and return the first step of the plateau stage once there is one."""
        async with self._changing():
            self._admission.validated(step, correctness)
        return self._admission.stage.first_plateau_step if self._admission.stage else None

    async def batch(self, seconds: float) -> Batch | None:
        """Wait for the next batch, or return None. Leases expire here, so call it often."""

        def is_assembled() -> bool:
            before = self._admission.counts.total()
            self._admission.expire(time.monotonic())
            tickets = self._admission.batch()
            if self._admission.counts.total() != before:
                self._notify()
            return tickets is not None

        if not await wait_until(self._changes, is_assembled, seconds):
            return None
        return Batch(self._keys(self._admission.in_flight()), self._admission.is_plateau(), self._is_stopped)

    async def unread(self, known: Container[Key]) -> tuple[list[Key], dict[Key, Queued]]:
        """Return the keys of the batch in flight and of the likely next one, and the groups not known."""
        keys = self._keys([*self._admission.in_flight(), *self._admission.upcoming()])
        return keys, {key: self._groups[key[0]] for key in keys if key not in known}

    async def advance(self) -> dict[str, float]:
        """Free the trained batch, move to the next step, and return the flow's metrics for the step."""
        async with self._changing():
            self._admission.advance()
            ready = self._admission.ledger.having(State.READY)
            self._groups = {entry.ticket: self._groups[entry.ticket] for entry in ready}
        held_back_s, self._held_back_s = self._held_back_s, 0.0
        blocked_s, self._blocked_s = self._blocked_s, 0.0
        return {
            **{f"flow/{name}": count for name, count in self._admission.counts.items()},
            **{f"spent/{name}": count for name, count in self._admission.ledger.cost.items()},
            "flow/ready": len(ready),
            "time/held_back_s": held_back_s,
            "time/blocked_s": blocked_s,
        }

    async def stop(self) -> None:
        async with self._changing():
            self._is_stopped = True
            self._admission.stop()

    async def in_flight(self) -> list[int]:
        return self._admission.in_flight()

    async def last_failure(self) -> str | None:
        return self._admission.last_failure

    async def dropped(self, known: int) -> list[dict[str, Any]]:
        """Return a row for each dropped problem after the first `known`."""
        rows, dropped = [], self._admission.ledger.dropped
        for ticket, reason in reversed([*islice(reversed(dropped.items()), len(dropped) - known)]):
            problem, epoch = self._order[ticket]
            rows.append(
                {
                    "group": ticket,
                    "dataset": problem.dataset,
                    "problem_id": problem.id,
                    "epoch": epoch,
                    "reason": reason,
                }
            )
        return rows

    async def snapshot(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the state to store in a checkpoint, and the groups that are ready to train."""
        ready = [self._groups[entry.ticket].stream for entry in self._admission.ledger.having(State.READY)]
        return self._admission.snapshot() | {"order": self._order.identity}, ready

    async def tell(self, event: Event) -> None:
        """Queue an event from the learner for the driver."""
        self._events.put_nowait(event)

    async def next_event(self, has_handled_one: bool) -> Event:
        """Wait for the learner's next event. `has_handled_one` acknowledges the previous one."""
        if has_handled_one:
            self._events.task_done()
        return await self._events.get()

    async def until_heard(self) -> None:
        """Wait until the driver has recorded every event."""
        await self._events.join()

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._admission.restore(checkpoint.state()["flow"])
        for group in from_parquet(checkpoint.read("ready.parquet")):
            self._groups[group.id] = Queued(to_stream(group), Timing())

    def _keys(self, tickets: list[int]) -> list[Key]:
        return [(ticket, self._admission.ledger.open[ticket].attempt) for ticket in tickets]

    def _allowance(self, generator: str) -> int:
        ledger, available = self._admission.ledger, self._admission.available()
        leased = len(ledger.having(State.LEASED))
        return self._shares.allowance(ledger.held[generator], available, leased, time.monotonic())

    @asynccontextmanager
    async def _changing(self, offers_more: bool = True) -> AsyncIterator[None]:
        async with self._lock:
            yield
            self._notify(offers_more)

    def _notify(self, offers_more: bool = True) -> None:
        """Update the gauges and wake the waiting calls. The caller holds the lock."""
        now = time.monotonic()
        states = {state: len(self._admission.ledger.having(state)) for state in State}
        if self._held_back_since is not None:
            self._held_back_s += now - self._held_back_since
        self._held_back_since = None if states[State.LEASED] or self._admission.available() else now
        for state in (State.PENDING, State.LEASED, State.READY):
            self._metrics.set("queue_groups", states[state], state=state.value)
        self._changes.notify_all()
        if offers_more and self._admission.available():
            self._work_available.notify_all()
