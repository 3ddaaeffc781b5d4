"""What an agent is asked, and what it can look up."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Passage:
    id: str
    title: str
    text: str


@dataclass(frozen=True)
class Evidence:
    """Text that supports a gold answer, and the title that it stands under in the corpus."""

    title: str
    text: str


@dataclass(frozen=True)
class Problem:
    dataset: str
    id: str
    question: str
    answers: tuple[str, ...]
    evidence: tuple[Evidence, ...] = ()
    prompt: tuple[dict[str, str], ...] = ()  # The dataset's own chat messages, used as they are.

    def record(self) -> dict[str, Any]:
        """The row of a question file that reads back as this problem."""
        return {
            "id": self.id,
            "question": self.question,
            "golden_answers": list(self.answers),
            "evidence": [vars(evidence) for evidence in self.evidence],
        }


@dataclass(frozen=True)
class Dataset:
    """Questions by split, and the corpus that answers them."""

    splits: dict[str, list[Problem]]
    corpus: list[Passage]
