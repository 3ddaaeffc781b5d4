"""The ledger, which tracks the state of every problem in every epoch."""

from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

_NOT_STORED = ("deadline", "holder", "is_alone")


class State(StrEnum):
    """The state of a ticket."""

    PENDING = "pending"
    LEASED = "leased"
    READY = "ready"
    TRAINED = "trained"
    DROPPED = "dropped"


@dataclass
class Entry:
    """An open ticket, which holds a slot: it is admitted, and not yet trained or dropped."""

    ticket: int
    state: State = State.PENDING
    attempt: int = 0
    failures: int = 0
    crashes: int = 0  # crashes of a process while it had this ticket
    strikes: int = 0  # crashes for which no other suspect could be blamed
    holder: str = ""
    is_alone: bool = False  # whether it was leased as the only suspect in flight
    was_stale: bool = False
    version: int = 0  # leased: the oldest weights that it may use; ready: the oldest that it did use
    deadline: float = 0.0
    size: int = 0
    redraws: int = 0
    is_barren: bool = False
    cost: Counter[str] = field(default_factory=Counter)  # summed over all its results, used or not


class Ledger:
    """The state of every ticket. A ticket numbers one (dataset, row, epoch), in order of admission.

    Only open and dropped tickets are stored: any other below `issued` has been trained.
    """

    def __init__(self) -> None:
        self.issued = 0
        self.open: dict[int, Entry] = {}
        self.ready_bytes = 0
        self.held: Counter[str] = Counter()  # the number of leases of each holder
        # Unlike a dict, an OrderedDict finds its first entry at once, however many were removed before it.
        self._by_state: dict[State, dict[int, Entry]] = {state: OrderedDict() for state in State}
        self._resampling: dict[int, Entry] = OrderedDict()
        self.dropped: dict[int, str] = {}  # with those that were skipped, and the reason for each
        self.cost: Counter[str] = Counter()  # of the closed tickets, and the budget of every attempt

    def state(self, ticket: int) -> State:
        if ticket in self.open:
            return self.open[ticket].state
        if ticket >= self.issued:
            return State.PENDING
        return State.DROPPED if ticket in self.dropped else State.TRAINED

    def having(self, state: State) -> Collection[Entry]:
        """Return a live view of the open entries in `state`, in the order in which they entered it."""
        return self._by_state[state].values()

    def oldest_resampling(self) -> Entry | None:
        """Return the entry that has been leased the longest, of those whose earlier result went stale."""
        return next(iter(self._resampling.values()), None)

    def move(self, entry: Entry, state: State) -> None:
        """Change an entry's state, and update the counts of leases and ready bytes."""
        if self._by_state[entry.state].pop(entry.ticket, None) and entry.state is State.READY:
            self.ready_bytes -= entry.size
        self.held[entry.holder] += (state is State.LEASED) - (entry.state is State.LEASED)
        entry.state = state
        self._resampling.pop(entry.ticket, None)
        if state is State.LEASED and entry.was_stale:
            self._resampling[entry.ticket] = entry
        if entry.ticket in self.open:
            self._by_state[state][entry.ticket] = entry
            if state is State.READY:
                self.ready_bytes += entry.size

    def admit(self) -> Entry:
        """Open the next ticket, and return its entry."""
        entry = self.open[self.issued] = Entry(self.issued)
        self.move(entry, State.PENDING)
        self.issued += 1
        return entry

    def leased(self, ticket: int, attempt: int) -> Entry | None:
        """Return the leased entry, or None if this attempt has been superseded or has already reported."""
        entry = self.open.get(ticket)
        return entry if entry and entry.state is State.LEASED and entry.attempt == attempt else None

    def close(self, ticket: int, drop_reason: str | None = None) -> None:
        """Close a ticket as trained, or as dropped if there is a `drop_reason`."""
        entry = self.open.pop(ticket)
        self.move(entry, State.TRAINED if drop_reason is None else State.DROPPED)
        self.cost.update(entry.cost)
        if drop_reason is not None:
            self.dropped[ticket] = drop_reason

    def drop_reasons(self) -> Counter[str]:
        return Counter(self.dropped.values())

    def snapshot(self) -> dict[str, Any]:
        return {
            "issued": self.issued,
            "cost": dict(self.cost),
            "open": [
                {k: v for k, v in (vars(entry) | {"cost": dict(entry.cost)}).items() if k not in _NOT_STORED}
                for entry in self.open.values()
            ],
            "dropped": [{"ticket": ticket, "reason": reason} for ticket, reason in self.dropped.items()],
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Load a snapshot into a new ledger. Tickets that were leased become pending again."""
        self.issued, self.cost = snapshot["issued"], Counter(snapshot["cost"])
        self.dropped = {each["ticket"]: each["reason"] for each in snapshot["dropped"]}
        for stored in snapshot["open"]:
            entry = Entry(**stored | {"state": State.PENDING, "cost": Counter(stored["cost"])})
            self.open[entry.ticket] = entry
            self.move(entry, State.READY if stored["state"] == State.READY else State.PENDING)
