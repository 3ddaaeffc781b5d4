"""The ledger: what has become of every problem of every epoch."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

_STORED = ("ticket", "state", "attempt", "failures", "was_stale", "version", "redraws", "is_barren", "cost")


class State(StrEnum):
    PENDING = "pending"
    LEASED = "leased"
    READY = "ready"
    TRAINED = "trained"
    DROPPED = "dropped"


@dataclass
class Entry:
    """A ticket that holds a slot: admitted, and neither trained nor dropped yet."""

    ticket: int
    state: State = State.PENDING
    attempt: int = 0
    failures: int = 0
    was_stale: bool = False
    version: int = 0  # leased: the oldest weights that it may use; ready: the oldest that it did use
    deadline: float = 0.0
    size: int = 0
    redraws: int = 0
    is_barren: bool = False
    cost: Counter[str] = field(default_factory=Counter)  # of every result so far, used or not


class Ledger:
    """A ticket numbers one (dataset, row, epoch), in the order of admission.

    Only open and dropped tickets are stored: any other below `issued` has been trained.
    """

    def __init__(self) -> None:
        self.issued = 0
        self.open: dict[int, Entry] = {}
        self.dropped: dict[int, str] = {}
        self.cost: Counter[str] = Counter()  # of the tickets that are closed

    def state(self, ticket: int) -> State:
        if ticket in self.open:
            return self.open[ticket].state
        if ticket >= self.issued:
            return State.PENDING
        return State.DROPPED if ticket in self.dropped else State.TRAINED

    def having(self, state: State) -> list[Entry]:
        return [entry for entry in self.open.values() if entry.state is state]

    def admit(self) -> Entry:
        entry = self.open[self.issued] = Entry(self.issued)
        self.issued += 1
        return entry

    def leased(self, ticket: int, attempt: int) -> Entry | None:
        """The entry, unless this attempt has been superseded or has already reported."""
        entry = self.open.get(ticket)
        return entry if entry and entry.state is State.LEASED and entry.attempt == attempt else None

    def close(self, ticket: int, drop_reason: str | None = None) -> None:
        self.cost.update(self.open.pop(ticket).cost)
        if drop_reason is not None:
            self.dropped[ticket] = drop_reason

    def drop_reasons(self) -> Counter[str]:
        return Counter(self.dropped.values())

    def snapshot(self) -> dict[str, Any]:
        return {
            "issued": self.issued,
            "cost": dict(self.cost),
            "open": [{name: getattr(entry, name) for name in _STORED} for entry in self.open.values()],
            "dropped": [{"ticket": ticket, "reason": reason} for ticket, reason in self.dropped.items()],
        }
