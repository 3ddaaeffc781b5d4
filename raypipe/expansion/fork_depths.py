"""A bandit that learns how deep in a path to fork."""

import random

# The shares of a path's turns that a fork may keep. Each costs about half as much as the one before.
DEPTHS = (0, 1 / 2, 3 / 4, 7 / 8)
_PRIOR_COST = 4.0  # Before any evidence, a depth is expected to find a contrast for this many chains.
_DECAY = 0.999  # at each fork, since the turns that decide the reward change as the policy learns


class ForkDepths:
    """Thompson sampling over `DEPTHS`, with a Gamma belief about each one's contrasts for a unit of cost."""

    def __init__(self) -> None:
        self._contrasts = dict.fromkeys(DEPTHS, 0.0)
        self._costs = dict.fromkeys(DEPTHS, 0.0)

    def choose(self, rng: random.Random) -> float:
        """Return a depth. It is at most one past the best so far, since too deep a fork is wasted."""
        costs = {depth: _PRIOR_COST + cost for depth, cost in self._costs.items()}
        best = max(DEPTHS, key=lambda depth: self._contrasts[depth] / costs[depth])
        allowed = DEPTHS[: DEPTHS.index(best) + 2]
        return max(allowed, key=lambda depth: rng.gammavariate(1 + self._contrasts[depth], 1 / costs[depth]))

    def record(self, depth: float, cost: float, is_contrast: bool) -> None:
        """Record a fork: its cost in chains, and whether its reward differed from that of its source."""
        for each in DEPTHS:
            self._contrasts[each] *= _DECAY
            self._costs[each] *= _DECAY
        self._contrasts[depth] += is_contrast
        self._costs[depth] += cost
