"""The task of `env.kind: code`."""

from collections.abc import Sequence
from typing import Any

from raypipe.agent import Agent
from raypipe.config.env import CodeEnvConfig
from raypipe.config.method import LearnedRewardConfig, TestsRewardConfig, ThompsonConfig
from raypipe.config.recipe import Recipe
from raypipe.evaluation.metrics import COSTS, WELL_FORMED
from raypipe.evaluation.predictions import Prediction
from raypipe.expansion.base import Expansion
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.protocols.reward import Reward
from raypipe.services.base import Calls, Service
from raypipe.services.grading.service import GradingService
from raypipe.services.reward_model.service import RewardModelService
from raypipe.tasks.base import Labeller, Task, ToolCall
from raypipe.tasks.code.asking import programming_problem
from raypipe.tasks.code.demonstrations import derive_programs
from raypipe.tasks.code.env import CodeEnv
from raypipe.tasks.code.evaluation import attempts, predict_programs
from raypipe.tasks.code.files import CodeReader
from raypipe.tasks.code.functions import generate_functions
from raypipe.tasks.code.metrics import CODE_METRICS
from raypipe.tasks.code.replies import reference_of
from raypipe.tasks.code.rewards import LearnedReward, TestsReward
from raypipe.tasks.code.thompson import Thompson
from raypipe.tree import Node

_GRADING = ("tests_passed", "solved", "feedback")


class CodeTask(Task):
    """The agent writes a program, or repairs one, and the sandbox runs its tests."""

    metrics = (*CODE_METRICS, WELL_FORMED, *COSTS)
    reader = CodeReader()
    has_preformatted_answers = True
    answers_note = "Each program is the first sample, and pass@1 is over all the samples."
    with_trees = "expansion.kind=thompson advantage=tree"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.eval_temperature = recipe.eval.temperature

    def services(self, trains: bool = True) -> dict[str, Service]:
        recipe, services = self.recipe, super().services(trains)
        services["sandbox"] = GradingService(recipe.sandbox, recipe.tools.attempts)
        if (trains or recipe.eval.reward) and isinstance(recipe.reward, LearnedRewardConfig):
            services["reward"] = RewardModelService(recipe.reward)
        return services

    def generate_splits(self) -> dict[str, list[Problem]] | None:
        data = self.recipe.data
        return generate_functions(data.functions) if data.functions and not data.train else None

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> CodeEnv:
        assert isinstance(self.recipe.env, CodeEnvConfig)
        return CodeEnv(self.recipe.env, tokenizer, tools["sandbox"])

    def make_expansion(self) -> Expansion:
        config = self.recipe.expansion
        return Thompson(config) if isinstance(config, ThompsonConfig) else super().make_expansion()

    def make_reward(self, scorers: Calls) -> Reward:
        config = self.recipe.reward
        if isinstance(config, TestsRewardConfig):
            return TestsReward(config.codebleu)
        if isinstance(config, LearnedRewardConfig):
            return LearnedReward(scorers["reward"])
        return super().make_reward(scorers)

    async def demonstrations(
        self, env: Environment, scripts: list[Any], problems: list[Problem]
    ) -> list[list[Node]]:
        assert isinstance(env, CodeEnv) and self.recipe.warm_start
        if scripts:
            return await super().demonstrations(env, scripts, problems)
        return await derive_programs(
            env, problems, self.recipe.warm_start.demonstrations or 0, self.recipe.run.seed
        )

    def labeller(self) -> Labeller:
        from raypipe.tasks.code.labelling import label_programs  # Imported here, since it needs torch.

        return label_programs

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        return await predict_programs(agent, problem, self.recipe.eval)

    def evaluation_settings(self) -> dict[str, Any]:
        # Stored evaluations are identified by these settings, and the first release had no `packages`.
        keys = {"cpu_s", "memory_mb", "file_mb"} | ({"packages"} if self.recipe.sandbox.packages else set())
        return {
            "eval": self.recipe.eval.model_dump(include={"samples", "temperature", "repairs"}),
            "sandbox": self.recipe.sandbox.model_dump(include=keys),
        }

    def problem_of(self, question: str) -> Problem:
        return programming_problem(question)

    async def solve(self, agent: Agent, problem: Problem, seed: int) -> list[list[Node]]:
        assert isinstance(agent.env, CodeEnv)
        # A user may ask for a program and give no tests.
        root = await agent.env.root(problem) if problem.spec.size else agent.env.prompt(problem, None)
        return await attempts(agent, problem, root, self.recipe.eval.repairs, seed)

    def answer_of(self, node: Node) -> str | None:
        return node.info.get("code")

    def tool_calls(self, node: Node) -> list[ToolCall]:
        grading = {name: node.info.get(name) for name in _GRADING}
        return [ToolCall("tests", {"code": node.info["code"]}, grading)] if "code" in node.info else []

    def feedback(self, node: Node) -> str:
        return "It passes every test." if node.info.get("solved") else node.info.get("feedback", "")

    def revised_answer(self, root: Node) -> str | None:
        return parent["code"] if (parent := root.info.get("parent")) else None

    async def preview(self, env: Environment, problem: Problem) -> Node:
        assert isinstance(env, CodeEnv)
        buggy = problem.spec.buggy
        return env.prompt(problem, {"code": buggy, "feedback": "(How it fails.)"} if buggy else None)

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        assert isinstance(env, CodeEnv)
        program = reference_of(problem.spec) or "# A sample program"
        return [await self.preview(env, problem), Node(action_ids=env.write(program))]

    def describe_golds(self, golds: Sequence[str]) -> str:
        return f"# The reference\n{golds[0].rstrip()}" if golds else ""
