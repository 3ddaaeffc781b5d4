"""The base of the task families whose episodes end in a short answer to a question."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from raypipe.agent import Agent
from raypipe.config.method import Matching, SearchRewardConfig
from raypipe.config.recipe import Recipe
from raypipe.data.columns import ANSWER, HOW_TO_MAP, PREDICTION, QUESTION, TEXT
from raypipe.data.files import problem_from, question_rows, read_problems
from raypipe.data.golds import final_answer
from raypipe.data.matching import match
from raypipe.data.records import Record, scan_records
from raypipe.data.world import generate_world
from raypipe.evaluation.maths import maths_score
from raypipe.evaluation.metrics import ANSWER_METRICS, COSTS, WELL_FORMED, Metric
from raypipe.evaluation.predictions import Prediction
from raypipe.problem import Problem
from raypipe.protocols.judge import Judge
from raypipe.tasks.answers.rewards import answer_reward, is_well_formed, mean_correctness
from raypipe.tasks.base import Task, ToolCall
from raypipe.tasks.reader import Reader
from raypipe.tree import Node
from raypipe.util.errors import InputError


class QuestionReader(Reader):
    """Reads questions and their gold answers, in any of the layouts in docs/recipes.md."""

    kind = "questions"

    def __init__(self, matching: Matching = "unicode", needs_answers: bool = True) -> None:
        self.matching, self.needs_answers = matching, needs_answers

    def problem(self, record: Record, dataset: str, row: int) -> Problem:
        return problem_from(record, dataset, row, self.matching, self.needs_answers)

    def kind_of(self, record: Record) -> str:
        keys = record.fields.keys()
        has_answers = keys & {*ANSWER, "reward_model"}
        if has_answers and keys & set(PREDICTION):
            return "predictions"
        if has_answers or keys & set(QUESTION) or ("prompt" in keys and not self.needs_answers):
            return "questions"
        if keys & set(TEXT):
            return "corpus"
        raise record.error(
            f"it holds neither questions nor passages (found: {', '.join(keys)}). {HOW_TO_MAP}"
        )

    def read(self, location: str, dataset: str, split: str | None = None) -> list[Problem]:
        return read_problems(location, dataset, self.matching, self.needs_answers)

    def scan(self, location: str) -> Iterator[Record | InputError]:
        for record in scan_records(location):
            yield from question_rows(record) if isinstance(record, Record) else [record]


class AnswerTask(Task):
    """A task whose environment notes `answer` and `well_formed`, which are scored against gold answers."""

    metrics: Sequence[Metric] = (*ANSWER_METRICS, WELL_FORMED, *COSTS)
    reader: Reader = QuestionReader()

    def __init__(self, recipe: Recipe) -> None:
        if self.reader is AnswerTask.reader:  # A subclass may have its own.
            self.reader = QuestionReader(recipe.matching, needs_answers=not recipe.has_own_reward)
        rewarded = recipe.reward.metric if isinstance(recipe.reward, SearchRewardConfig) else "f1"
        if self.metrics[0] in ANSWER_METRICS:  # A subclass may have put its own first.
            self.metrics = sorted(self.metrics, key=lambda metric: metric.name != rewarded)
        super().__init__(recipe)

    def load_splits(self) -> dict[str, list[Problem]]:
        splits, warm_start = super().load_splits(), self.recipe.warm_start
        if warm_start and not warm_start.file and not all(each.answers for each in splits["train"]):
            raise InputError(
                "The warm start is derived from gold answers, and some training questions have none. "
                "Set warm_start.file, or warm_start=null."
            )
        return splits

    def generate_splits(self) -> dict[str, list[Problem]] | None:
        data = self.recipe.data
        return generate_world(data.world).splits if data.world and not data.train else None

    @classmethod
    def problem_warnings(cls, problems: Sequence[Problem], recipe: Recipe | None) -> list[str]:
        if recipe and recipe.reward.kind == "plugin" and (bare := sum(not each.answers for each in problems)):
            return [f"No gold answer was found in {bare:,} of the rows, so only your reward scores those."]
        if not recipe or recipe.matching != "published" or recipe.is_maths:
            return []
        if not (worked := sum(any(final_answer(gold) != gold for gold in each.answers) for each in problems)):
            return []
        return [
            f"In {worked:,} of the rows the gold answer is a worked solution, and matching=published "
            "compares answers with the whole of it. Set matching=unicode to use its final answer."
        ]

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        (path,) = await self.solve(agent, problem, seed=0)
        return await self.prediction_of(problem, path)

    async def prediction_of(self, problem: Problem, path: list[Node]) -> Prediction:
        """Return an episode's answer with its scores."""
        answer = self.answer_of(path[-1])
        scores = match(answer, problem.answers, self.recipe.matching) if problem.answers else {}
        if self.recipe.is_maths:
            scores["math"] = await maths_score(answer, problem.answers)
        return Prediction.of(
            problem,
            prediction=answer,
            well_formed=float(is_well_formed(path)),
            searches=[str(node.info["query"]) for node in path if "query" in node.info],
            **scores,
            **{metric.name: self.cost(path)[metric.name] for metric in COSTS},
        )

    def failed(self, problem: Problem, reason: str) -> Prediction:
        return Prediction.of(problem, error=reason, **match(None, ()) if problem.answers else {})

    async def judge(self, judge: Judge, predictions: Sequence[Prediction]) -> list[Prediction]:
        config = self.recipe.reward

        def rewarded(each: Prediction) -> Prediction:
            if each.judged is None or not (self.recipe.is_judged and self.recipe.eval.reward):
                return each
            assert isinstance(config, SearchRewardConfig)
            reward = answer_reward(config, each.prediction is not None, each.well_formed or 0, each.judged)
            return replace(each, reward=reward)

        return list(map(rewarded, await super().judge(judge, predictions)))

    def correctness(self, predictions: Sequence[Prediction]) -> float | None:
        config = self.recipe.reward
        return (
            mean_correctness(predictions, config.metric) if isinstance(config, SearchRewardConfig) else None
        )

    def evaluation_settings(self) -> dict[str, Any]:
        # Evaluations that were stored before the key existed had the published rule.
        settings: dict[str, Any] = (
            {} if self.recipe.matching == "published" else {"matching": self.recipe.matching}
        )
        return settings | ({"metric": "math"} if self.recipe.is_maths else {})

    def tool_calls(self, node: Node) -> list[ToolCall]:
        if "query" in node.info:
            return [ToolCall("search", {"query": node.info["query"]})]
        return super().tool_calls(node)

    def score_of(self, prediction: Prediction) -> tuple[str, float | None]:
        if self.recipe.is_maths or (self.recipe.has_own_reward and prediction.reward is not None):
            return super().score_of(prediction)
        return ("F1", prediction.f1) if prediction.judged is None else ("judged", prediction.judged)
