"""An agent's answers to held-out questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raypipe.agent import Agent
from raypipe.concurrency import together
from raypipe.data.problem import Problem
from raypipe.errors import Outage, UnfitProblem
from raypipe.judging.base import Judge, judged
from raypipe.rewards.answers import is_well_formed
from raypipe.rewards.matching import match
from raypipe.tree import cost_of

_JUDGED_AT_ONCE = 512


@dataclass(frozen=True)
class Prediction:
    """A line of a predictions file. What is not known is None."""

    dataset: str
    id: str
    question: str
    golden_answers: list[str]
    prediction: str | None = None  # None if the agent gave no answer.
    em: float | None = 0.0
    f1: float | None = 0.0
    idk: float | None = 0.0
    scores: dict[str, float] | None = None  # of programs, in place of those three
    judged: float | None = None
    well_formed: float | None = None
    tool_calls: float | None = None
    generated_tokens: float | None = None
    searches: list[str] | None = None
    error: str | None = None  # Why the question could not be put to the agent.
    unscored: str | None = None  # Why the judge gave no verdict.


async def predict(agent: Agent, problem: Problem) -> Prediction:
    asked = Prediction(problem.dataset, problem.id, problem.question, list(problem.answers))
    try:
        path = [await agent.env.root(problem)]
        path += await agent.finish(problem, path, seed=0)
    except (Outage, UnfitProblem) as error:
        return replace(asked, error=str(getattr(error, "cause", error)))
    answer = path[-1].info.get("answer")
    figures: dict[str, Any] = match(answer, problem.answers) | cost_of(path)
    figures["searches"] = [str(node.info["query"]) for node in path if "query" in node.info]
    return replace(asked, prediction=answer, well_formed=float(is_well_formed(path)), **figures)


async def judge_all(judge: Judge, predictions: Sequence[Prediction]) -> list[Prediction]:
    async def one(each: Prediction) -> Prediction:
        if each.error is not None:
            return each
        try:
            verdict = await judged(judge, each.question, each.golden_answers, each.prediction)
        except Outage as error:
            return replace(each, judged=None, unscored=str(error))
        return replace(each, judged=verdict, unscored=None)

    done: list[Prediction] = []
    for start in range(0, len(predictions), _JUDGED_AT_ONCE):
        done += await together(map(one, predictions[start : start + _JUDGED_AT_ONCE]))
    return done
