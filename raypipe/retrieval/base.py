"""What every kind of index offers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol


class Ranker(Protocol):
    def build(self, texts: Iterable[str], folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def rank(self, queries: Sequence[str], k: int) -> list[list[tuple[int, float]]]:
        """For each query, the rows and scores of at most k passages, best first."""
