"""Decides which generator answers which held-out problems, and finds one that crashes its generator."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

_CRASHES_TO_GIVE_UP = 3
_MAX_CHUNK = 8


@dataclass(frozen=True)
class Assignment:
    """Some rows of an evaluation, for one generator."""

    rows: range
    crashes: int = 0
    is_suspect: bool = False  # If so, it runs alone, so that no other work is blamed for a crash.

    def after_crash(self) -> list["Assignment"]:
        """Return what to try next. It is empty if this is a single problem that crashes every generator.

        One crash may be bad luck. After a second, the rows are halved until the cause is alone.
        """
        half, crashes = len(self.rows) // 2, self.crashes + 1
        if half and crashes > 1:
            return [Assignment(rows, 1, is_suspect=True) for rows in (self.rows[:half], self.rows[half:])]
        return (
            [Assignment(self.rows, crashes, self.is_suspect or crashes > 1)]
            if crashes < _CRASHES_TO_GIVE_UP
            else []
        )


class EvaluationQueue:
    """Deals an evaluation's rows out in small chunks, so that a slow or lost generator holds up few."""

    def __init__(self, problems: int, concurrency: int, generators: int) -> None:
        """Each of about this many `generators` answers up to `concurrency` questions at once."""
        size = max(1, min(_MAX_CHUNK, concurrency, problems // (4 * generators)))
        rows = range(problems)
        self._waiting = deque(Assignment(rows[start : start + size]) for start in rows[::size])
        self._room = 2 * concurrency  # A chunk counts whole until its slowest question is answered.
        self._load: Counter[str] = Counter()

    @property
    def is_empty(self) -> bool:
        """Return whether no rows wait to be dealt."""
        return not self._waiting

    def deal(self, generators: Sequence[str]) -> list[tuple[str, Assignment]]:
        """Give chunks, in order, to the least busy of these generators, while one has room."""
        dealt = []
        while self._waiting and generators:
            name, weight = min(generators, key=self._load.__getitem__), self._weight(self._waiting[0])
            if self._load[name] + weight > self._room:
                break
            self._load[name] += weight
            dealt.append((name, self._waiting.popleft()))
        return dealt

    def returned(self, generator: str, assignment: Assignment, has_crashed: bool = False) -> bool:
        """Record the end of an assignment, and return whether its rows will be dealt again."""
        self._load[generator] -= self._weight(assignment)
        retries = assignment.after_crash() if has_crashed else []
        self._waiting.extendleft(reversed(retries))
        return bool(retries)

    def _weight(self, assignment: Assignment) -> int:
        return self._room if assignment.is_suspect else len(assignment.rows)
