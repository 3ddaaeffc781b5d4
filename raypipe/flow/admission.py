"""Admission control: what may be sampled and what is trained next, within the staleness bound."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any

from raypipe.config.roles import FlowConfig
from raypipe.flow.drops import DropStreak
from raypipe.flow.ledger import Entry, Ledger, State
from raypipe.flow.selection import UNLIKELY, Selection, is_flat
from raypipe.flow.stage import Stage
from raypipe.flow.suspects import Suspects
from raypipe.util.errors import RunError


@dataclass(frozen=True)
class Lease:
    """A generator's permission to sample one ticket, with weights no older than `min_version`."""

    ticket: int
    attempt: int
    min_version: int
    redraws: int = 0
    may_abandon: bool = False  # whether the generator gives the group up once it is too old to be trained
    pilot: int = 0  # if not 0, this many chains are sampled in place of the recipe's expansion


@dataclass(frozen=True)
class Result:
    """The facts about a scored group that admission needs."""

    oldest_version: int
    size: int
    is_barren: bool = False
    cost: Mapping[str, int] = field(default_factory=dict)  # of its trees
    rewards: Sequence[float] = ()
    budget: Mapping[str, int] = field(default_factory=dict)  # of all that was sampled for it


class Admission:
    """The state machine that leases tickets to generators and assembles their results into batches.

    `version` counts the batches consumed, and names the weights that will train the next one. The time is
    passed in, so every behaviour can be tested without waiting.
    """

    def __init__(
        self,
        config: FlowConfig,
        steps: int,
        tickets: int | None = None,
        stage: Stage | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.ledger = Ledger()
        self.stage = stage
        self.version = 0
        self.counts = Counter(stale=0, reissued=0, dropped=0, redrawn=0, unscored=0, skipped=0)
        self.last_failure: str | None = None
        self._config = config
        self._selection = selection or Selection()
        self._steps = steps
        self._tickets = float("inf") if tickets is None else tickets
        self._batch: list[int] | None = None
        self._streak = DropStreak()
        self._suspects = Suspects()
        self._released_holders: set[str] = set()
        self._needs_sweep = True  # whether a ready group may be stale or barred
        self._barred: dict[int, str] = {}

    def lease(self, now: float, holder: str = "") -> Lease | None:
        """Lease a pending ticket to `holder`, or else a new one. Return None if none may start now."""
        if holder in self._released_holders:  # A dead generator's last request can still arrive.
            return None
        if (ticket := self._suspects.take()) is not None:
            entry, version = self.ledger.open[ticket], self.version
        elif self._skip_to_chosen():
            # A ticket that is due to be trained soon need not wait for weights that are still on their way.
            due = self.version + len(self.ledger.open) // self._config.groups_per_step
            entry, version = self.ledger.admit(), max(0, due - self._config.max_staleness)
        else:
            return None
        entry.holder, entry.version, entry.deadline = holder, version, now + self._config.lease_s
        self.ledger.move(entry, State.LEASED)
        self._suspects.leased(entry)
        entry.attempt += 1
        pilot = 0 if entry.redraws else self._selection.pilot(entry.ticket)
        # A problem that has failed may hang. It must run until its lease expires, or it is never dropped.
        return Lease(entry.ticket, entry.attempt, version, entry.redraws, not entry.failures, pilot)

    def available(self) -> int:
        """Return how many leases could be granted now."""
        return self._suspects.available() + self._free_slots()

    def complete(self, lease: Lease, result: Result) -> bool:
        """Record a lease's result. Return False, and ignore the result, if the lease is no longer valid."""
        entry = self.ledger.leased(lease.ticket, lease.attempt)
        if entry is None:
            return False
        entry.version, entry.size, entry.is_barren = result.oldest_version, result.size, result.is_barren
        self.ledger.move(entry, State.READY)
        self._suspects.returned(entry, has_succeeded=True)
        entry.cost.update(result.cost)
        self.ledger.cost.update(result.budget)
        self._streak = DropStreak(self._tried())
        if entry.ticket in self._barred:
            self._drop(entry, self._barred[entry.ticket])
        elif reason := self._selection.skips(entry.ticket, result.rewards, bool(lease.pilot)):
            self._skip(entry, reason)
        elif lease.pilot and is_flat(result.rewards):  # A pilot with mixed rewards is trained as it is.
            self._requeue(entry)
            entry.redraws += 1
        else:
            self._needs_sweep |= entry.version < self.version - self._config.max_staleness
            self._redraw(entry)
        return True

    def validated(self, step: int, correctness: float) -> None:
        """Pass a validation score to BAPO's stage, and redraw barren groups if the plateau has begun."""
        if self.stage:
            self.stage.observe(step, correctness, self._next_open_step())
            for entry in list(self.ledger.having(State.READY)):
                self._redraw(entry)

    def is_plateau(self) -> bool:
        """Return whether the batch being assembled or trained is in BAPO's plateau stage.

        The answer does not change once that batch is assembled.
        """
        return self.stage is not None and self.stage.is_plateau(self.version + 1)

    def fail(self, lease: Lease, reason: str, retry: bool = True, is_unscored: bool = False) -> None:
        """Record a failed attempt, and reissue the ticket or drop it. Only a drop frees its slot."""
        entry = self.ledger.leased(lease.ticket, lease.attempt)
        if entry is None:
            return
        entry.failures += 1
        entry.was_stale = False  # The learner does not wait for a problem that may hang.
        self._suspects.returned(entry)
        self.counts["unscored"] += is_unscored
        self._take_back(entry, reason, is_dropped=not retry or entry.failures >= self._config.attempts)

    def give_back(self, lease: Lease, stale_cost: Mapping[str, int] | None = None) -> None:
        """Reissue a ticket through no fault of its problem.

        Either its group was never started, or it became too old to be trained after spending `stale_cost`.
        """
        if entry := self.ledger.leased(lease.ticket, lease.attempt):
            self._suspects.returned(entry)
            if stale_cost is None:
                self._requeue(entry)
            else:
                entry.cost.update(stale_cost)
                self._resample(entry)

    def crash(self, lease: Lease, role: str) -> None:
        """Record a crash of the process that had the lease, and reissue the ticket or drop it.

        The crash counts against the problem only if no other problem can be to blame.
        """
        if entry := self.ledger.leased(lease.ticket, lease.attempt):
            is_guilty = self._suspects.crashed(entry)
            self._take_back(
                entry, f"it killed each {role} that took it" if is_guilty else f"its {role} died", is_guilty
            )

    def release(self, holder: str, has_crashed: bool = True) -> None:
        """Take back each lease of a generator that is gone, and refuse it any new lease."""
        self._released_holders.add(holder)
        for entry in [entry for entry in self.ledger.having(State.LEASED) if entry.holder == holder]:
            lease = Lease(entry.ticket, entry.attempt, entry.version)
            self.crash(lease, "generator") if has_crashed else self.give_back(lease)

    def expire(self, now: float) -> None:
        """Fail the leases that are past their deadline."""
        for entry in list(takewhile(lambda entry: entry.deadline <= now, self.ledger.having(State.LEASED))):
            reason = f"no result came within flow.lease_s = {self._config.lease_s:g} s"
            self.fail(Lease(entry.ticket, entry.attempt, entry.version), reason)

    def bar(self, tickets: Iterable[int], reason: str) -> None:
        """Mark tickets to be dropped when their results arrive, so that they are never trained."""
        self._barred |= dict.fromkeys(tickets, reason)
        self._needs_sweep = True

    def in_flight(self) -> list[int]:
        """Return the tickets of the batch that has been handed out and is not yet trained."""
        return self._batch or []

    def upcoming(self) -> list[int]:
        """Return the ready tickets that are first in line for the batch after the one in flight."""
        taken = set(self.in_flight())
        waiting = sorted((e for e in self.ledger.having(State.READY) if e.ticket not in taken), key=_priority)
        return [entry.ticket for entry in waiting[: self._config.groups_per_step]]

    def stop(self) -> None:
        """End the work once the batch in flight, if there is one, is trained."""
        self._steps = self.version + bool(self._batch)

    def snapshot(self) -> dict[str, Any]:
        """Return the state to store in a checkpoint. Call this between two batches."""
        stage = self.stage and asdict(self.stage)
        return {
            "version": self.version,
            "counts": dict(self.counts),
            "stage": stage,
            "selection": self._selection.snapshot(),
            **self.ledger.snapshot(),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.version = snapshot["version"]
        self.counts.update(snapshot["counts"])
        if selection := snapshot.get("selection"):  # The first release's checkpoints have none.
            self._selection.restore(selection)
        self.stage = snapshot["stage"] and Stage(**snapshot["stage"])
        self.ledger.restore(snapshot)
        self._streak = DropStreak(self._tried())
        for entry in self.ledger.having(State.PENDING):
            self._suspects.wait(entry)

    def batch(self) -> list[int] | None:
        """Return the tickets of the next step, which stay the same until `advance`.

        None means that the batch is not ready yet, and an empty list that the work is over.
        """
        if self._batch is None:
            self._batch = self._assemble()
        return self._batch

    def advance(self) -> None:
        """Move to the next step. Call this once the batch is trained, and before publishing its weights."""
        for ticket in self._batch or ():
            self.ledger.close(ticket)
        self._batch = None
        self.version += 1
        self._selection.advance()
        self._needs_sweep = True

    def _take_back(self, entry: Entry, reason: str, is_dropped: bool) -> None:
        self.last_failure = reason
        if is_dropped:
            self._drop(entry, reason)
            self._streak.add(reason)
        else:
            self.counts["reissued"] += 1
            self._requeue(entry)

    def _drop(self, entry: Entry, reason: str) -> None:
        self.counts["dropped"] += 1
        self.ledger.close(entry.ticket, reason)

    def _skip_to_chosen(self) -> bool:
        """Skip the tickets that are not chosen, and return whether the next one can be admitted now."""
        while self._free_slots():
            if self._selection.admits(self.ledger.issued):
                return True
            self._skip(self.ledger.admit(), UNLIKELY)
        return False

    def _skip(self, entry: Entry, reason: str) -> None:
        self.counts["skipped"] += 1
        self.ledger.close(entry.ticket, reason)

    def _requeue(self, entry: Entry) -> None:
        self.ledger.move(entry, State.PENDING)
        self._suspects.wait(entry)

    def _resample(self, entry: Entry) -> None:
        self._requeue(entry)
        entry.was_stale = True
        self.counts["stale"] += 1

    def _tried(self) -> int:
        """Return how many tickets have been issued and not skipped."""
        return self.ledger.issued - self.counts["skipped"]

    def _next_open_step(self) -> int:
        """Return the first step whose batch is not yet assembled."""
        return self.version + (1 if self._batch is None else 2)

    def _redraw(self, entry: Entry) -> None:
        """Send a barren group back to be sampled again, if BAPO's plateau stage calls for that."""
        stage = self.stage
        if not (stage and entry.is_barren and entry.redraws < stage.redraws):
            return
        if stage.is_plateau(self._next_open_step()) and entry.ticket not in (self._batch or ()):
            self._requeue(entry)
            entry.redraws += 1
            self.counts["redrawn"] += 1

    def _free_slots(self) -> int:
        size, ledger = self._config.groups_per_step, self.ledger
        batches = min(self._config.max_staleness + 1, self._steps - self.version)
        if ledger.ready_bytes >= self._config.max_queue_bytes:
            batches = min(batches, 1)
        room = min(batches * size - len(ledger.open), self._tickets - ledger.issued)
        return max(0, int(min(room, self._streak.room(self._tried()))))

    def _assemble(self) -> list[int] | None:
        size, ledger = self._config.groups_per_step, self.ledger
        if self.version >= self._steps:
            return []
        oldest_allowed = self.version - self._config.max_staleness
        if self.stage and self.stage.awaits(oldest_allowed):
            return None  # Wait for the validation: the staleness bound applies to the stage too.
        if self._needs_sweep:
            self._sweep(oldest_allowed)
        ready = ledger.having(State.READY)
        if len(ready) < min(size, len(ledger.open)):
            return None
        if (resampling := ledger.oldest_resampling()) and resampling.version <= oldest_allowed:
            # Wait for a resampled problem that is about to go stale again, or quick ones would be favoured.
            return None
        if len(ready) < size:
            # Failures return sooner than successes, so a streak of drops counts only with nothing in flight.
            if not self._streak.room(self._tried()):
                raise _all_dropped(self._streak.reasons)
            if ledger.issued < self._tickets:
                return None
            # No problem is left with which to tell an outage from some bad problems, so go by their share.
            if self._streak.is_most_of(min(ledger.issued, (self._config.max_staleness + 1) * size)):
                raise _all_dropped(self._streak.reasons)
            if self.counts["skipped"] == ledger.issued:
                raise RunError(
                    f"All {ledger.issued} problems were skipped, since no group had mixed rewards. "
                    "Check the reward, or set selection.kind=all."
                )
            if len(ledger.dropped) == ledger.issued:
                raise _all_dropped(ledger.drop_reasons())
        return [entry.ticket for entry in sorted(ready, key=_priority)[:size]]

    def _sweep(self, oldest_allowed: int) -> None:
        """Drop the ready groups that are barred, and send the stale ones back to be sampled again."""
        for entry in list(self.ledger.having(State.READY)):
            if entry.ticket in self._barred:
                self._drop(entry, self._barred[entry.ticket])
            elif entry.version < oldest_allowed:
                self._resample(entry)
        self._needs_sweep = False


def _all_dropped(reasons: Counter[str]) -> RunError:
    return RunError(
        f"The last {reasons.total()} problems were all dropped. "
        f"The commonest reason: {reasons.most_common(1)[0][0]}."
    )


def _priority(entry: Entry) -> tuple[int, bool, int]:
    return entry.version, not entry.was_stale, entry.ticket
