"""Decides which requests may run together, by reserving the most cache that they could come to need.

A running sequence therefore never has to be preempted.
"""

from bisect import bisect_left, insort
from typing import Protocol

Prompt = tuple[int, ...]


class Reservations(Protocol):
    """The room in a cache that is promised to the running requests."""

    def add(self, prompt: Prompt, max_tokens: int) -> bool:
        """Reserve room for a request, and return whether there was enough. A lone request always fits."""

    def remove(self, prompt: Prompt, max_tokens: int) -> None:
        """Give back the room of a request that was added."""


class SharedReservations:
    """Reservations in a cache of prefixes, where a token that several prompts share takes one slot."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._prompts: list[Prompt] = []  # Sorted, so that each shares the most with a neighbour.

    def add(self, prompt: Prompt, max_tokens: int) -> bool:
        needed = self._unshared(prompt) + max_tokens
        if self._prompts and needed > self._free:
            return False
        self._free -= needed
        insort(self._prompts, prompt)
        return True

    def remove(self, prompt: Prompt, max_tokens: int) -> None:
        del self._prompts[bisect_left(self._prompts, prompt)]
        self._free += self._unshared(prompt) + max_tokens

    def _unshared(self, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens follow its longest common prefix with a reserved one."""
        index = bisect_left(self._prompts, prompt)
        neighbours = self._prompts[max(0, index - 1) : index + 1]
        return len(prompt) - max((_common_length(prompt, each) for each in neighbours), default=0)


class SeparateReservations:
    """Reservations in a cache where each sequence has its own tokens, and a state as large as `extra` more.

    With `max_batch`, at most that many sequences run, and each is padded to the longest.
    """

    def __init__(self, capacity: int, extra: int = 0, max_batch: int | None = None) -> None:
        self._capacity, self._extra, self._max_batch = capacity, extra, max_batch
        self._sizes: list[int] = []

    def add(self, prompt: Prompt, max_tokens: int) -> bool:
        sizes = [*self._sizes, len(prompt) + max_tokens + self._extra]
        if self._max_batch is None:
            fits = sum(sizes) <= self._capacity
        else:
            fits = len(sizes) <= self._max_batch and len(sizes) * max(sizes) <= self._capacity
        if self._sizes and not fits:
            return False
        self._sizes = sizes
        return True

    def remove(self, prompt: Prompt, max_tokens: int) -> None:
        self._sizes.remove(len(prompt) + max_tokens + self._extra)


def _common_length(first: Prompt, second: Prompt) -> int:
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])
