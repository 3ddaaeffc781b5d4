"""The task of `env.kind: mix`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from raypipe.agent import Agent
from raypipe.config.mix import naming
from raypipe.config.recipe import Recipe
from raypipe.data.mixing import by_member, out_of_mix
from raypipe.evaluation.metrics import COSTS, REWARD
from raypipe.evaluation.predictions import Prediction
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.protocols.reward import Reward
from raypipe.services.base import Calls, Service
from raypipe.tasks.base import Task, ToolCall
from raypipe.tasks.families import make_task
from raypipe.tasks.mix.parts import MEMBER, MixEnv, MixExpansion, MixReward
from raypipe.tree import Node
from raypipe.util.storage import Folder


class MixTask(Task):
    """Several tasks in one run. Each member is an ordinary task, which is given its own problems only."""

    own_files = "env.tasks.NAME.data.train=train.jsonl env.tasks.NAME.data.test=test.jsonl"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._members = {name: make_task(member) for name, member in recipe.members.items()}
        own = [
            replace(
                metric,
                name=f"{name}/{metric.name}",
                label=f"{name}: {metric.label}",
                only_with=metric.only_with and f"{name}/{metric.only_with}",
            )
            for name, task in self._members.items()
            for metric in task.metrics
            if metric not in COSTS
        ]
        self.metrics = [REWARD, *own, *COSTS]
        self.has_preformatted_answers = any(task.has_preformatted_answers for task in self._members.values())

    def services(self, trains: bool = True) -> dict[str, Service]:
        services = {}
        for name, task in self._members.items():
            for section, service in task.services(trains).items():
                # Actors and replicas are found by name, and two members may have one kind of service.
                service.name, service.topic = f"{name}-{service.name}", f"{name} {service.topic}"
                service.tool = service.tool and f"{name}-{service.tool}"
                services[f"env.tasks.{name}.{section}"] = service
        return services

    def warnings(self, problems: Sequence[Problem], trains: bool = True) -> list[str]:
        found = []
        for name, theirs in by_member(problems).items():
            with naming(name):
                own = self._members[name].warnings([out_of_mix(each)[1] for each in theirs], trains)
            found += [f"In env.tasks.{name}: {each}" for each in own]
        return found

    def check_template(self) -> None:
        for name, task in self._members.items():
            with naming(name):
                task.check_template()

    def write_files(self, folder: Folder) -> None:
        for name, task in self._members.items():
            task.write_files(folder / f"tasks/{name}")

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> Environment:
        envs = {
            name: task.make_env(tokenizer, _calls_of(name, tools)) for name, task in self._members.items()
        }
        return cast(Environment, MixEnv(envs))  # Every episode is played in a session.

    def make_expansion(self) -> MixExpansion:
        return MixExpansion({name: task.make_expansion() for name, task in self._members.items()})

    def make_pilot(self, chains: int) -> MixExpansion:
        return MixExpansion({name: task.make_pilot(chains) for name, task in self._members.items()})

    def make_reward(self, scorers: Calls) -> MixReward:
        members = self._members.items()
        return MixReward({name: task.make_reward(_calls_of(name, scorers)) for name, task in members})

    async def demonstrations(
        self, env: Environment, scripts: list[tuple[str, list[Any], list[Problem]]], problems: list[Problem]
    ) -> list[list[Node]]:
        """Return every member's demonstrations. A script is a member's name, scripts and problems."""
        episodes, envs = [], cast(MixEnv, env).members
        for name, *arguments in scripts:
            with naming(name):
                episodes += await self._members[name].demonstrations(envs[name], *arguments)
        return episodes

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        return await self.evaluate(agent, problem)

    async def evaluate(self, agent: Agent, problem: Problem, reward: Reward | None = None) -> Prediction:
        name, own = out_of_mix(problem)
        task = self._members[name]
        agent = Agent(agent.engine, cast(MixEnv, agent.env).members[name], task.eval_temperature)
        own_reward = reward.members[name] if isinstance(reward, MixReward) else None
        return self._in_mix(name, await task.evaluate(agent, own, own_reward))

    def failed(self, problem: Problem, reason: str) -> Prediction:
        name, own = out_of_mix(problem)
        return self._in_mix(name, self._members[name].failed(own, reason))

    def _in_mix(self, name: str, prediction: Prediction) -> Prediction:
        dataset, weight = f"{name}/{prediction.dataset}", self.recipe.weights[name]
        error = prediction.error or prediction.reward_error  # The mix's mean must not lose a task unnoticed.
        return replace(prediction, dataset=dataset, mix_weight=weight, error=error, reward_error=None)

    def evaluation_settings(self) -> dict[str, Any]:
        return {"tasks": {name: task.evaluation_settings() for name, task in self._members.items()}}

    def answer_of(self, node: Node) -> str | None:
        return self._members[node.info[MEMBER]].answer_of(node)

    def tool_calls(self, node: Node) -> list[ToolCall]:
        return self._members[node.info[MEMBER]].tool_calls(node)

    def revised_answer(self, root: Node) -> str | None:
        return self._members[root.info[MEMBER]].revised_answer(root)

    def cost(self, nodes: Iterable[Node]) -> dict[str, int]:
        nodes, total = list(nodes), Counter[str]()
        for name, task in self._members.items():
            total.update(task.cost(node for node in nodes if node.info[MEMBER] == name))
        return dict(total)

    def calls_made(self, nodes: Iterable[Node]) -> int:
        nodes = list(nodes)
        return self._members[nodes[0].info[MEMBER]].calls_made(nodes) if nodes else 0

    def score_of(self, prediction: Prediction) -> tuple[str, float | None]:
        task = self._members.get(prediction.mix_task or "")  # `compare` may bring another run's answers.
        return task.score_of(prediction) if task else super().score_of(prediction)


def _calls_of(member: str, calls: Calls) -> Calls:
    prefix = f"env.tasks.{member}."
    return {key.removeprefix(prefix): call for key, call in calls.items() if key.startswith(prefix)}
