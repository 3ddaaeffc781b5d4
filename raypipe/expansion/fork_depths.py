"""A bandit that learns how deep in a path to fork."""

import random

# The shares of a path's turns that a fork may keep. Each costs about half as much as the one before.
DEPTHS = (0, 1 / 2, 3 / 4, 7 / 8)
_PRIOR_COST = 4.0  # Before any evidence, a depth is expected to find a success for this many chains.
_DECAY = 0.999  # at each fork, since the turns that decide the reward change as the policy learns


class ForkDepths:
    """Thompson sampling over `DEPTHS`, with a Gamma belief about each one's successes for a unit of cost."""

    def __init__(self) -> None:
        self._successes = dict.fromkeys(DEPTHS, 0.0)
        self._costs = dict.fromkeys(DEPTHS, 0.0)

    def choose(self, rng: random.Random) -> float:
        """Return a depth. It is at most one past the best so far, since too deep a fork is wasted."""
        costs = {depth: _PRIOR_COST + cost for depth, cost in self._costs.items()}
        best = max(DEPTHS, key=lambda depth: self._successes[depth] / costs[depth])
        allowed = DEPTHS[: DEPTHS.index(best) + 2]
        return max(allowed, key=lambda depth: rng.gammavariate(1 + self._successes[depth], 1 / costs[depth]))

    def record(self, depth: float, cost: float, is_success: bool) -> None:
        """Record a fork from a failed path: its cost in chains, and whether it succeeded."""
        for each in DEPTHS:
            self._successes[each] *= _DECAY
            self._costs[each] *= _DECAY
        self._successes[depth] += is_success
        self._costs[depth] += cost
