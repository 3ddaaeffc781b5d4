"""How many generators a run should have, and how they share its work."""

import math
from dataclasses import dataclass

_STARVED = 0.2  # The share of its time that the learner may wait before the pool grows.
_MARGIN = 0.1
_ASKING_S = 2.0


@dataclass
class PoolScaler:
    """It judges whole steps, at least `window_s` of them, since within a step every role waits at times."""

    fewest: int
    most: int
    window_s: float
    _total_s: float = 0.0
    _starved_s: float = 0.0
    _held_back_s: float = 0.0

    def size_after(
        self, step_s: float, starved_s: float, held_back_s: float, ready: int, starting: int
    ) -> int:
        """In this step the learner waited `starved_s`, and no generator had work for `held_back_s`."""
        self._total_s += step_s
        self._starved_s += starved_s
        self._held_back_s += held_back_s
        size = ready + starting
        if self._total_s < self.window_s:
            return size
        starved, idle = self._starved_s / self._total_s, self._held_back_s / self._total_s
        self._total_s = self._starved_s = self._held_back_s = 0.0
        if starved > max(_STARVED, idle) and not starting:
            size = math.ceil(ready / max(1 - starved, 0.5))
        elif starved < _MARGIN:
            # Those that are starting are not needed, and one goes if the rest would still have time to spare.
            size = ready - (idle > 1 / max(ready, 1) + _MARGIN)
        return min(max(size, self.fewest), self.most)


class FairShare:
    """Keeps the first generator that asks from taking all the work, and leaving a new one none."""

    def __init__(self) -> None:
        self._asking: dict[str, tuple[int, float]] = {}

    def asks(self, name: str, held: int, now: float) -> None:
        self._asking[name] = held, now

    def allowance(self, name: str, available: int, now: float) -> int:
        """How many of the available groups it may take. One that has stopped asking gets no share."""
        self._asking = {
            other: (held, at)
            for other, (held, at) in self._asking.items()
            if other == name or now - at < _ASKING_S
        }
        total = available + sum(held for held, _ in self._asking.values())
        held, _ = self._asking.get(name, (0, now))
        return max(0, min(available, math.ceil(total / max(len(self._asking), 1)) - held))
