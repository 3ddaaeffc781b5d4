"""An agent's answers to held-out questions."""

from dataclasses import dataclass
from typing import Any

from raypipe.agent import Agent
from raypipe.data.problem import Problem
from raypipe.errors import Outage, UnfitProblem
from raypipe.rewards.answers import answer_parts


@dataclass(frozen=True)
class Prediction:
    """A line of a predictions file."""

    dataset: str
    id: str
    question: str
    golden_answers: list[str]
    prediction: str | None = None  # None if the agent gave no answer.
    em: float = 0.0
    f1: float = 0.0
    well_formed: float = 0.0
    searches: int = 0
    generated_tokens: int = 0
    error: str | None = None  # Why the question could not be put to the agent.


async def predict(agent: Agent, problem: Problem) -> Prediction:
    asked: dict[str, Any] = {
        "dataset": problem.dataset,
        "id": problem.id,
        "question": problem.question,
        "golden_answers": list(problem.answers),
    }
    try:
        path = [agent.env.root(problem)]
        path += await agent.finish(problem, path, seed=0)
    except (Outage, UnfitProblem) as error:
        return Prediction(**asked, error=str(error))
    parts = answer_parts(problem, path)
    return Prediction(
        **asked,
        prediction=path[-1].info.get("answer"),
        em=parts["em"],
        f1=parts["f1"],
        well_formed=parts["well_formed"],
        searches=sum("query" in node.info for node in path),
        generated_tokens=sum(len(node.action_ids) for node in path),
    )
