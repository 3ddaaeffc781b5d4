"""What a judge is asked."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from raypipe.rewards.matching import exact_match, is_idk


@dataclass(frozen=True)
class Case:
    question: str
    golds: tuple[str, ...]
    prediction: str


Judge = Callable[[Case], Awaitable[bool]]  # Raises Unscored if there is no verdict.


class Backend(Protocol):
    async def probability(self, case: Case) -> float:
        """That the prediction is correct. Raises Unscored if there is no verdict."""

    async def close(self) -> None: ...


async def judged(judge: Judge, question: str, golds: Sequence[str], answer: str | None) -> float:
    """1 or 0. The judge is asked only about a guess that is no exact match."""
    if not answer or is_idk(answer):
        return 0.0
    return exact_match(answer, golds) or float(await judge(Case(question, tuple(golds), answer)))
