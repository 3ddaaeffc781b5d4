"""Tells a problem that kills its process from those that were only beside it."""

from collections.abc import Iterable

from raypipe.flow.ledger import Entry

_CRASHES_TO_SUSPECT = 2
_STRIKES_TO_DROP = _CRASHES_TO_SUSPECT + 1  # As many as that, it may owe to one that is not yet a suspect.


class Suspects:
    """After a crash they are tried one at a time, and each that comes through doubles that number.

    So a lost node's problems are soon back at full speed. Other problems are never held up.
    """

    def __init__(self) -> None:
        self._at_once = 1
        self._out: set[int] = set()

    def may_go(self, pending: Iterable[Entry]) -> list[Entry]:
        """In the order in which they should."""
        waiting = sorted(pending, key=lambda entry: (-entry.crashes, entry.ticket))
        count = sum(map(_is_suspect, waiting))
        return waiting[: min(count, max(0, self._at_once - len(self._out)))] + waiting[count:]

    def leased(self, entry: Entry) -> None:
        entry.is_alone = _is_suspect(entry) and self._at_once == 1
        if _is_suspect(entry):
            self._out.add(entry.ticket)

    def returned(self, entry: Entry, has_succeeded: bool = False) -> None:
        if has_succeeded and entry.ticket in self._out:
            self._at_once = min(2 * self._at_once, 1 << 20)
            entry.crashes = entry.strikes = 0
        self._out.discard(entry.ticket)

    def crashed(self, entry: Entry) -> bool:
        """Whether it is now proven guilty."""
        self.returned(entry)
        entry.crashes += 1
        entry.strikes += entry.is_alone
        if _is_suspect(entry):
            self._at_once = 1
        return entry.strikes >= _STRIKES_TO_DROP


def _is_suspect(entry: Entry) -> bool:
    return entry.crashes >= _CRASHES_TO_SUSPECT
