"""Choosing which problems are worth sampling, and which sampled groups are worth training."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from raypipe.config.recipe import Recipe
from raypipe.config.selection import BeliefsConfig, DynamicConfig
from raypipe.flow.order import MixedOrder, Order
from raypipe.util.seeds import derive_seed

UNLIKELY = "it seemed too easy or too hard"
FLAT = "its rewards were all equal"
SKIPS = (UNLIKELY, FLAT)  # the reasons for which a problem goes untrained by choice, and not by a fault


class Selection:
    """The rule that samples and trains every problem. Its subclasses skip some."""

    def admits(self, ticket: int) -> bool:
        """Return whether to sample a new ticket. Each is asked about once, in order."""
        return True

    def pilot(self, ticket: int) -> int:
        """Return how many chains to try a ticket with before its whole group, or 0 for no pilot."""
        return 0

    def skips(self, ticket: int, rewards: Sequence[float], is_pilot: bool) -> str | None:
        """Record a group's rewards, and return the reason to skip its ticket, if there is one."""
        return None

    def advance(self) -> None:
        """Move to the next step."""

    def snapshot(self) -> dict[str, Any]:
        return {}

    def restore(self, snapshot: dict[str, Any]) -> None:
        pass


class DynamicSampling(Selection):
    """DAPO's rule: a group whose rewards are all equal is thrown away, and the next problem is sampled."""

    def __init__(self, config: DynamicConfig, groups_per_step: int) -> None:
        self._max_admitted = (config.max_batches - 1) * groups_per_step
        self._admitted = 0  # in this step
        self._kept: set[int] = set()  # the tickets that are trained even if they are flat

    def admits(self, ticket: int) -> bool:
        self._admitted += 1
        if self._admitted > self._max_admitted:  # Otherwise a step with no mixed group would never end.
            self._kept.add(ticket)
        return True

    def skips(self, ticket: int, rewards: Sequence[float], is_pilot: bool) -> str | None:
        is_kept = ticket in self._kept
        self._kept.discard(ticket)
        return FLAT if is_flat(rewards) and not is_kept else None

    def advance(self) -> None:
        self._admitted = 0

    def snapshot(self) -> dict[str, Any]:
        return {"admitted": self._admitted, "kept": sorted(self._kept)}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._admitted, self._kept = snapshot["admitted"], set(snapshot["kept"])


@dataclass
class RewardRange:
    """The lowest and the highest reward so far. They tell a success from a failure on any scale."""

    low: float | None = None
    high: float | None = None

    def add(self, rewards: Sequence[float]) -> None:
        known = [each for each in (self.low, self.high, *rewards) if each is not None]
        self.low, self.high = min(known), max(known)

    def is_best(self, reward: float) -> bool:
        """Return whether no better reward has been seen, and a worse one has."""
        return self.low is not None and self.high is not None and self.low < reward >= self.high


class Beliefs(Selection):
    """Thompson sampling over problems, with a Beta belief about each one's success rate.

    The beliefs change only between steps, so that no choice depends on which group came back first.
    """

    def __init__(self, config: BeliefsConfig, order: Order | MixedOrder, seed: int) -> None:
        self._config, self._order, self._seed = config, order, seed
        self._counts: dict[tuple[str, str], tuple[float, float]] = {}  # successes and failures, by problem
        self._ranges: dict[str, RewardRange] = {}  # by dataset, since the tasks of a mix have their own
        self._news: list[tuple[int, Sequence[float]]] = []  # this step's tickets, with their rewards

    def admits(self, ticket: int) -> bool:
        counts = self._counts.get(self._name(ticket))
        return counts is None or self._draw(ticket, *counts)

    def pilot(self, ticket: int) -> int:
        return 0 if self._name(ticket) in self._counts else self._config.pilot

    def skips(self, ticket: int, rewards: Sequence[float], is_pilot: bool) -> str | None:
        self._news.append((ticket, rewards))
        is_unlikely = is_pilot and is_flat(rewards) and not self._draw(ticket, *self._tally(ticket, rewards))
        return UNLIKELY if is_unlikely else None

    def advance(self) -> None:
        news, self._news = sorted(self._news, key=lambda each: each[0]), []
        for ticket, rewards in news:
            self._ranges.setdefault(self._name(ticket)[0], RewardRange()).add(rewards)
        for ticket, rewards in news:
            name, decay = self._name(ticket), self._config.decay
            (successes, failures), (won, lost) = self._counts.get(name, (0, 0)), self._tally(ticket, rewards)
            self._counts[name] = decay * successes + won, decay * failures + lost

    def snapshot(self) -> dict[str, Any]:
        return {
            "counts": [[*name, *counts] for name, counts in self._counts.items()],
            "ranges": {dataset: vars(each) for dataset, each in self._ranges.items()},
            "news": list(self._news),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._counts = {(dataset, id_): (won, lost) for dataset, id_, won, lost in snapshot["counts"]}
        self._ranges = {dataset: RewardRange(**each) for dataset, each in snapshot["ranges"].items()}
        self._news = list(map(tuple, snapshot["news"]))

    def _name(self, ticket: int) -> tuple[str, str]:
        problem, _ = self._order[ticket]
        return problem.dataset, problem.id

    def _tally(self, ticket: int, rewards: Sequence[float]) -> tuple[int, int]:
        """Count a group's successes and failures, on whatever scale its rewards are."""
        if is_flat(rewards):
            seen = self._ranges.get(self._name(ticket)[0], RewardRange())
            successes = len(rewards) * seen.is_best(rewards[0])
        else:
            mean = fmean(rewards)
            successes = sum(reward > mean for reward in rewards)
        return successes, len(rewards) - successes

    def _draw(self, ticket: int, successes: float, failures: float) -> bool:
        """Return whether a success rate that is drawn from a belief is in the band, or the floor applies."""
        rng, (low, high) = random.Random(derive_seed(self._seed, "selection", ticket)), self._config.band
        return (
            rng.random() < self._config.floor or low <= rng.betavariate(1 + successes, 1 + failures) <= high
        )


def is_flat(rewards: Sequence[float]) -> bool:
    return len(set(rewards)) < 2


def selection_of(recipe: Recipe, order: Order | MixedOrder) -> Selection:
    config = recipe.selection
    if isinstance(config, DynamicConfig):
        return DynamicSampling(config, recipe.flow.groups_per_step)
    return Beliefs(config, order, recipe.run.seed) if isinstance(config, BeliefsConfig) else Selection()
