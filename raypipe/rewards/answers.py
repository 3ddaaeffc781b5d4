"""Exact match and F1 against gold answers, and the reward that adds points for format."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raypipe.data.problem import Problem
from raypipe.rewards.base import Score
from raypipe.tree import Node

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_ALL_OR_NOTHING = {"yes", "no", "noanswer"}


def normalize(answer: str) -> str:
    return " ".join(_ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(prediction: str, golds: Sequence[str]) -> float:
    return float(normalize(prediction) in map(normalize, golds))


def f1(prediction: str, golds: Sequence[str]) -> float:
    return max((_word_f1(normalize(prediction), normalize(gold)) for gold in golds), default=0.0)


def _word_f1(prediction: str, gold: str) -> float:
    if prediction != gold and _ALL_OR_NOTHING & {prediction, gold}:
        return 0.0
    predicted, wanted = prediction.split(), gold.split()
    shared = (Counter(predicted) & Counter(wanted)).total()
    return 2 * shared / (len(predicted) + len(wanted)) if shared else 0.0


def answer_parts(problem: Problem, path: list[Node]) -> dict[str, float]:
    answer = path[-1].info.get("answer")
    if answer is None:
        return {"em": 0.0, "f1": 0.0, "answered": 0.0, "well_formed": 0.0}
    return {
        "em": exact_match(answer, problem.answers),
        "f1": f1(answer, problem.answers),
        "answered": 1.0,
        "well_formed": float(all(node.info["well_formed"] for node in path[1:])),
    }


@dataclass(frozen=True)
class AnswerReward:
    metric: str

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        parts = answer_parts(problem, path)
        if parts["well_formed"]:
            return Score(0.2 + 0.8 * parts[self.metric], parts)
        return Score(0.1 + 0.7 * parts[self.metric] if parts["answered"] else 0.0, parts)
