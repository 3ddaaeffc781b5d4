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


def verdict_without_judge(golds: Sequence[str], answer: str | None) -> float | None:
    """None for a guess that is no exact match, which alone needs the judge."""
    return 0.0 if not answer or is_idk(answer) else exact_match(answer, golds) or None


async def judged(judge: Judge, question: str, golds: Sequence[str], answer: str | None) -> float:
    verdict = verdict_without_judge(golds, answer)
    return float(await judge(Case(question, tuple(golds), answer or ""))) if verdict is None else verdict
