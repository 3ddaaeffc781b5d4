"""An episode as text, so that a plug-in need not deal in tokens."""

from dataclasses import dataclass, field
from typing import Any

# The fields of a node's `info` that only raypipe sets. A note with one of these names is kept in the last.
_OWN_NOTES = "own_notes"
_BUILT_IN = ("answer", "well_formed", "truncated", _OWN_NOTES)


@dataclass(frozen=True)
class Reply:
    """An environment's response to an action. With an answer, the episode is over.

    `reward`, `done` and an observation of chat messages are for a stateful environment.
    """

    observation: str | list[dict[str, Any]] = ""
    answer: str | None = None
    well_formed: bool = True
    notes: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Episode:
    """A finished path, with an entry for each turn in every list."""

    actions: list[str]
    observations: list[str]
    notes: list[dict[str, Any]]
    answer: str | None


def info_of(notes: dict[str, Any], fields: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return an environment's notes as a node's `info`, and set apart those named like our fields.

    `fields` are those that a task family adds to the common ones.
    """
    clashing = {name: value for name, value in notes.items() if name in _BUILT_IN + fields}
    others = {name: value for name, value in notes.items() if name not in clashing}
    return others | ({_OWN_NOTES: clashing} if clashing else {})


def notes_of(info: dict[str, Any]) -> dict[str, Any]:
    """Return a node's `info` as a reward's notes, with those that were set apart put back."""
    return info.get(_OWN_NOTES, {}) | info
