"""Which problem a ticket stands for."""

import random
from collections.abc import Sequence

from raypipe.data.problem import Problem
from raypipe.seeds import derive_seed


class Order:
    """Each epoch is a fresh shuffle that follows from the seed, so only ticket numbers need be kept."""

    def __init__(self, problems: Sequence[Problem], seed: int) -> None:
        self._problems = problems
        self._seed = seed
        self._shuffles: dict[int, list[int]] = {}

    def __getitem__(self, ticket: int) -> tuple[Problem, int]:
        """The problem and its epoch."""
        count = len(self._problems)
        epoch, place = divmod(ticket, count)
        if epoch not in self._shuffles:
            self._shuffles.pop(epoch - 2, None)
            self._shuffles[epoch] = random.Random(derive_seed(self._seed, epoch)).sample(range(count), count)
        return self._problems[self._shuffles[epoch][place]], epoch
