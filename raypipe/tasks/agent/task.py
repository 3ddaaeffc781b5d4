"""The task of `env.kind: agent`."""

import asyncio
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from raypipe.agent import Agent
from raypipe.config.env import AgentEnvConfig
from raypipe.config.recipe import Recipe
from raypipe.data.columns import QUESTION
from raypipe.data.records import Record, read_records
from raypipe.evaluation.metrics import with_reward
from raypipe.evaluation.predictions import Prediction
from raypipe.expansion.base import Expansion
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.protocols.reward import Reward, Score
from raypipe.services.base import Calls
from raypipe.tasks.agent.branching import NO_REWARD, Replaying
from raypipe.tasks.agent.env import AgentEnv
from raypipe.tasks.agent.pool import EpisodeFailed, WorkerPool
from raypipe.tasks.answers.task import AnswerTask, QuestionReader
from raypipe.tasks.base import ToolCall
from raypipe.tasks.reader import RowReader
from raypipe.tree import Node
from raypipe.util.decoding import warn_once
from raypipe.util.errors import InputError


class _AnyRowReader(QuestionReader):
    """Reads questions, with or without gold answers, or else rows of any shape."""

    def problem(self, record: Record, dataset: str, row: int) -> Problem:
        read = super().problem if _has_question(record) else RowReader().problem
        return read(record, dataset, row)

    def kind_of(self, record: Record) -> str:
        return self.kind

    def read(self, location: str, dataset: str, split: str | None = None) -> list[Problem]:
        first = next(read_records(location))
        holds_questions = _has_question(first) or isinstance(first.first("data"), list)
        return (super().read if holds_questions else RowReader().read)(location, dataset, split)


def _has_question(record: Record) -> bool:
    return record.first(*QUESTION, "prompt") is not None


@dataclass(frozen=True)
class _ReturnedReward:
    """The reward that the agent returned, or else the recipe's reward for its answer."""

    for_answers: Reward

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        if "reward" in path[-1].info:
            return Score(path[-1].info["reward"], {})
        return await self.for_answers.score(problem, path)


class AgentTask(AnswerTask):
    """The user's own program plays each episode, and calls the model through an endpoint."""

    reader = _AnyRowReader(needs_answers=False)
    own_files = "env.file=my_agent.py data.train=train.jsonl data.test=test.jsonl"
    with_trees = "env.replay=true expansion.kind=random advantage=tree+group"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert isinstance(recipe.env, AgentEnvConfig)
        self._config, self.reader = recipe.env, _AnyRowReader(recipe.matching, needs_answers=False)
        self.metrics = with_reward(self.metrics, is_first=True)  # An agent that returns one has no other.

    def warnings(self, problems: Sequence[Problem], trains: bool = True) -> list[str]:
        """Check that the agent loads, without running it."""
        if self._config.command and not shutil.which(self._config.command[0]):
            raise InputError(f"env.command names {self._config.command[0]}, which is no program here.")
        asyncio.run(self._load())
        found = super().warnings(problems, trains)
        if trains and self._config.timeout_s > self.recipe.flow.lease_s / 2:
            found.append("env.timeout_s is over half of flow.lease_s, so a hung episode can cost its group.")
        return found

    async def _load(self) -> None:
        pool = WorkerPool(self._config)
        try:
            async with pool.worker():
                pass
        except EpisodeFailed as error:
            raise InputError(f"{self._config.file} cannot be loaded: {error}.") from None
        finally:
            await pool.close()

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> Environment:
        env = AgentEnv(self._config, tokenizer, is_hosted=self.recipe.model.endpoint is not None)
        return cast(Environment, env)  # It has `play` in place of `step`.

    def make_expansion(self) -> Expansion:
        return Replaying(super().make_expansion(), self._can_score)

    def make_pilot(self, chains: int) -> Expansion:
        return Replaying(super().make_pilot(chains), self._can_score)

    def make_reward(self, scorers: Calls) -> Reward:
        reward = super().make_reward(scorers)
        return reward if self.recipe.reward.kind == "plugin" else _ReturnedReward(reward)

    def _can_score(self, env: AgentEnv, problem: Problem, leaf: Node) -> bool:
        """Return whether an episode has a reward. Raise InputError if the agent and the recipe disagree."""
        if self.recipe.reward.kind == "plugin":
            return True
        if "reward" in leaf.info and self.recipe.is_judged:
            raise InputError(
                "The agent returned a reward, but reward.metric=judged needs its answer as text."
            )
        if leaf.info.get("reward", 0) not in (0, 1) and f"{leaf.info['reward']:.15g}" in problem.answers:
            warn_once("Warning: the agent returned a number, which is its reward. Return an answer as text.")
        if "answer" in leaf.info and env.gives_rewards:
            raise InputError(
                "The agent returned an answer as text, but also gives rewards as numbers, and the two cannot "
                "be compared. Always return a number, or else always a text or None."
            )
        if "answer" in leaf.info and not problem.answers:
            raise InputError(
                f"The agent returned an answer, but problem {problem.id} of {problem.dataset} has no gold "
                "answer to score it with. Return a reward, or set reward.kind=plugin."
            )
        return "reward" in leaf.info or (bool(problem.answers) and not env.gives_rewards)

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        (path,) = await self.solve(agent, problem, seed=0)
        if not self._can_score(cast(AgentEnv, agent.env), problem, path[-1]):
            raise EpisodeFailed(NO_REWARD)
        if "reward" not in path[-1].info:
            return await self.prediction_of(problem, path)
        answer, reward = self.outcome_of(path)
        return Prediction.of(
            problem,
            prediction=answer,
            well_formed=float(all(node.info["well_formed"] for node in path[1:])),
            reward=None if self.recipe.reward.kind == "plugin" else reward,
            **super().cost(path),
        )

    def outcome_of(self, path: list[Node]) -> tuple[str | None, float | None]:
        if "reward" in path[-1].info:
            return path[-1].info["messages"][0]["content"], path[-1].info["reward"]
        return super().outcome_of(path)

    def tool_calls(self, node: Node) -> list[ToolCall]:
        return super().tool_calls(node) if "calls" in node.info else []

    def cost(self, nodes: Iterable[Node]) -> dict[str, int]:
        nodes = list(nodes)
        return super().cost(node for node in nodes if "is_replayed" not in node.info) | {
            "replayed_tokens": sum(node.info.get("replayed_tokens", 0) for node in nodes),
            "replayed_tool_calls": sum(node.info.get("replayed_tool_calls", 0) for node in nodes),
            "early_forks": sum(node.info.get("forked_early", False) for node in nodes),
            "failed_episodes": sum(len(node.info.get("failed_episodes", ())) for node in nodes),
        }

    def calls_made(self, nodes: Iterable[Node]) -> int:
        cost = self.cost(nodes)
        return cost["tool_calls"] + cost["replayed_tool_calls"]

    def correctness(self, predictions: Sequence[Prediction]) -> None:
        """Return None. Only BAPO needs it, and an agent that returns rewards has no answers to compare."""

    def score_of(self, prediction: Prediction) -> tuple[str, float | None]:
        return super().score_of(prediction) if prediction.f1 is not None else ("reward", prediction.reward)

    async def preview(self, env: Environment, problem: Problem) -> Node:
        """Return the question alone, since only a run of the agent shows its prompt."""
        return replace(await env.root(problem), observation_ids=self._decoder.encode(problem.question))

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        raise InputError("The agent writes its own prompts. To see an episode, use `raypipe ask`.")
