"""The task of `env.kind: stateful`."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from raypipe.agent import Agent
from raypipe.config.env import StatefulEnvConfig
from raypipe.config.method import SumRewardConfig
from raypipe.config.recipe import Recipe
from raypipe.evaluation.metrics import COSTS, TURNS, WELL_FORMED, Metric
from raypipe.evaluation.predictions import Prediction
from raypipe.expansion.base import Expansion
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.protocols.reward import Reward, Score
from raypipe.services.base import Calls
from raypipe.tasks.base import Task
from raypipe.tasks.conversation.conversation import Conversation, instructed
from raypipe.tasks.conversation.transcripts import Transcript
from raypipe.tasks.reader import RowReader
from raypipe.tasks.stateful.branching import TreesOrChains, chains_warning, probe, wants_branches
from raypipe.tasks.stateful.env import StatefulEnv
from raypipe.tasks.stateful.instance import instance_maker
from raypipe.tasks.stateful.problems import asked_problem, seed_of, seed_splits
from raypipe.tasks.user_code.calls import plugin_deadline
from raypipe.tree import Node
from raypipe.util.errors import InputError


class SumReward:
    """The sum of the rewards that the environment gave along a path."""

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        return Score(math.fsum(node.info["reward"] for node in path[1:]), {})


class StatefulTask(Task):
    """The agent acts in the user's environment, which keeps a state and gives a reward at each turn."""

    metrics: Sequence[Metric] = (TURNS, WELL_FORMED, *COSTS)
    reader = RowReader()

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert isinstance(recipe.env, StatefulEnvConfig)
        self._config, self._seconds = recipe.env, plugin_deadline(recipe)
        self.asked_with = "ROW" if recipe.data.train else "SEED"

    def generate_splits(self) -> dict[str, list[Problem]] | None:
        data = self.recipe.data
        return seed_splits(data.seeds) if data.seeds and not data.train else None

    def warnings(self, problems: Sequence[Problem], trains: bool = True) -> list[str]:
        """Try the environment on the first problem, and warn if it can be trained only with chains."""
        if not (trains and problems):
            return []
        make_instance = instance_maker(self._config, self._seconds)
        try:
            reason = asyncio.run(probe(make_instance, problems[0], seed_of(problems[0], 0)))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The environment {self._config.file} failed when it was tried on problem {problems[0].id}. "
                f"{type(error).__name__}: {error}"
            ) from None
        return [chains_warning(self.recipe, reason)] if reason and wants_branches(self.recipe) else []

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> StatefulEnv:
        conversation = Conversation(self._config, tokenizer)
        return StatefulEnv(self._config, conversation, instance_maker(self._config, self._seconds))

    def make_expansion(self) -> Expansion:
        expansion = super().make_expansion()
        return TreesOrChains(expansion, self.recipe) if wants_branches(self.recipe) else expansion

    def make_reward(self, scorers: Calls) -> Reward:
        return (
            SumReward() if isinstance(self.recipe.reward, SumRewardConfig) else super().make_reward(scorers)
        )

    async def demonstrations(
        self, env: Environment, scripts: list[Transcript], problems: list[Problem]
    ) -> list[list[Node]]:
        assert isinstance(env, StatefulEnv)
        shown = [
            replace(each, messages=instructed(each.messages, env.config.instructions)) for each in scripts
        ]
        return await super().demonstrations(env, shown, problems)

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        (path,) = await self.solve(agent, problem, seed=0)
        return Prediction.of(
            problem,
            prediction=self.answer_of(path[-1]) or path[-1].info["messages"][0]["content"],
            scores={TURNS.name: len(path) - 1},
            well_formed=float(all(node.info["well_formed"] for node in path[1:])),
            **super().cost(path),
        )

    def problem_of(self, question: str) -> Problem:
        return asked_problem(question, has_rows=bool(self.recipe.data.train))

    def outcome_of(self, path: list[Node]) -> tuple[str | None, float | None]:
        reward = math.fsum(node.info["reward"] for node in path[1:])
        return self.answer_of(path[-1]) or path[-1].info["messages"][0]["content"] or None, reward

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        action = {"role": "assistant", "content": "A sample action."}
        turns = [action, {"role": "user", "content": "A sample observation."}, action]
        return self.sample_conversation(await env.root(problem), turns)

    def cost(self, nodes: Iterable[Node]) -> dict[str, int]:
        nodes = list(nodes)
        return super().cost(nodes) | {
            "env_steps": sum(bool(node.action_ids) for node in nodes),
            "replayed_steps": sum(node.info.get("replayed_steps", 0) for node in nodes),
            "fallback_chains": sum(not node.action_ids and "is_fallback" in node.info for node in nodes),
        }

    def calls_made(self, nodes: Iterable[Node]) -> int:
        cost = self.cost(nodes)
        return cost["env_steps"] + cost["replayed_steps"]
