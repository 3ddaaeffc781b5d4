"""The interface of a task family: all that the rest of the code knows of search, code or any other."""

import json
import traceback
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from raypipe.agent import Agent
from raypipe.config.method import ChainsConfig, OutcomeConfig, RandomExpansionConfig, SearchRewardConfig
from raypipe.config.plugin import PluginConfig
from raypipe.config.recipe import Recipe
from raypipe.data.splits import hold_out
from raypipe.evaluation.metrics import Metric, with_reward
from raypipe.evaluation.predictions import Prediction, judge_all
from raypipe.expansion.base import Expansion
from raypipe.expansion.outcome_forks import OutcomeForks
from raypipe.expansion.random_branches import RandomBranches
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.protocols.judge import Judge
from raypipe.protocols.reward import Reward
from raypipe.services.base import Calls, Service
from raypipe.services.judging.service import JudgeService
from raypipe.tasks.answers.rewards import AnswerReward
from raypipe.tasks.conversation.transcripts import Transcript, play_transcripts, read_transcripts
from raypipe.tasks.episodes import RecordingAgent, transcript_of
from raypipe.tasks.reader import Reader
from raypipe.tasks.user_code.adapters import PluginExpansion, PluginReward
from raypipe.tasks.user_code.calls import plugin_deadline
from raypipe.tree import Node
from raypipe.util.concurrency import together
from raypipe.util.errors import InputError, Outage, RunError, UnfitProblem
from raypipe.util.secrets import redact
from raypipe.util.seeds import derive_seed
from raypipe.util.storage import Folder

if TYPE_CHECKING:  # It imports torch.
    from raypipe.services.reward_model.fitting import Labelled

Labeller = Callable[[Agent, Problem, Iterable[int]], Awaitable[list["Labelled"]]]


@dataclass(frozen=True)
class ToolCall:
    """A call that the environment made after an action."""

    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any] | None = None  # If None, the observation is its output.
    is_cached: bool = False  # whether an equal call is answered with this one's result


class Task(ABC):
    """A task family, as one recipe sets it up. It holds only the recipe, so any process can make one.

    A subclass sets `metrics` and `reader`, and writes `make_env` and `predict`. The rest has defaults.
    """

    metrics: Sequence[Metric]  # The first chooses the best checkpoint. `__init__` adds the reward.
    reader: Reader
    eval_temperature: float = 0.0
    has_preformatted_answers = False  # whether the report keeps an answer's white space
    asked_with = "QUESTION"  # what stands for the argument of `ask` in a suggested command
    takes_conversations = False  # whether the chat route gives it the earlier messages, as `Problem.prompt`
    answers_note = ""  # what the report says above its table of answers
    # The overrides that a finished run suggests, for the user's own files and for trees in place of chains.
    own_files = "data.train=train.jsonl data.test=test.jsonl"
    with_trees = "expansion.kind=random advantage=tree+group"

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.metrics = with_reward(self.metrics, is_first=recipe.has_own_reward)

    @cached_property
    def _decoder(self) -> Tokenizer:
        return Tokenizer.of(self.recipe.model)

    # Inputs

    def services(self, trains: bool = True) -> dict[str, Service]:
        """Return what the environment and the reward call, by the recipe section that configures each."""
        return {"llm_judge": JudgeService(self.recipe.llm_judge)} if self.recipe.llm_judge else {}

    def generate_splits(self) -> dict[str, list[Problem]] | None:
        """Return the generated problems by split, if the recipe asks for some and sets no `data.train`."""
        return None

    def load_splits(self) -> dict[str, list[Problem]]:
        """Return the problems of each split: those in its files, or else generated or held-out ones."""
        data = self.recipe.data
        splits = {
            split: self.reader.read_all(getattr(data, split), split)
            for split in ("train", "validation", "test")
        }
        if generated := self.generate_splits():
            return {split: problems or generated[split] for split, problems in splits.items()}
        if not splits["validation"]:
            splits["train"], splits["validation"] = hold_out(splits["train"], data.validation_share)
        return splits

    def warnings(self, problems: Sequence[Problem], trains: bool = True) -> list[str]:
        """Return what would make the results mislead, for `plan`, `train` and `eval` to print."""
        services = self.services(trains).values()
        return self.problem_warnings(problems, self.recipe) + [
            each for service in services for each in service.warnings()
        ]

    def write_files(self, folder: Folder) -> None:  # noqa: B027
        """Write any generated data that users should find in a new run directory."""

    def read_demonstrations(self, location: str) -> list[Any]:
        """Read `warm_start.file`, for `demonstrations`. By default it holds chat transcripts."""
        return read_transcripts(location)

    def check_template(self) -> None:  # noqa: B027
        """Raise InputError if the chat template cannot write this task's turns."""

    # Training

    @abstractmethod
    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> Environment:
        """Return the environment. `tools` has a function for each of the services that is a tool."""

    def make_expansion(self) -> Expansion:
        config = self.recipe.expansion
        if isinstance(config, PluginConfig):
            return PluginExpansion(config)
        if isinstance(config, ChainsConfig):
            return RandomBranches(trees=config.chains)
        if isinstance(config, OutcomeConfig):
            return OutcomeForks(config)
        assert isinstance(config, RandomExpansionConfig)
        return RandomBranches(config.trees, config.branches, config.rounds, config.keep)

    def make_pilot(self, chains: int) -> Expansion:
        """Return the expansion that tries a new problem cheaply, for `selection.pilot`."""
        return RandomBranches(trees=chains)

    def make_reward(self, scorers: Calls) -> Reward:
        """Return the reward. `scorers` has a function for each of the services that is not a tool."""
        config = self.recipe.reward
        if isinstance(config, PluginConfig):
            return PluginReward(
                config, Tokenizer.of(self.recipe.model), self.answer_of, plugin_deadline(self.recipe)
            )
        assert isinstance(config, SearchRewardConfig)
        return AnswerReward(config, scorers.get("llm_judge"), self.recipe.matching)

    async def demonstrations(
        self, env: Environment, scripts: list[Any], problems: list[Problem]
    ) -> list[list[Node]]:
        """Return the warm start's episodes, played from the `scripts` that `read_demonstrations` gave.

        A family that has "warm_start" in `uses` may be given none, and then derives them from `problems`.
        """
        return play_transcripts(scripts, self.recipe.env, self._decoder)

    def labeller(self) -> Labeller:
        """Return the function that samples and labels a problem's answers, for fitting a reward model."""
        raise InputError("A reward model needs a recipe with env.kind=code, such as tgpr-functions.")

    # Evaluating and answering

    @abstractmethod
    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        """Put a held-out problem to the agent. Raise Outage or UnfitProblem if that cannot be done."""

    def evaluation_reward(self, scorers: Calls) -> Reward | None:
        """Return the reward for `evaluate`, or None if it computes none. `judge` adds a judged reward."""
        return self.make_reward(scorers) if self.recipe.eval.reward and not self.recipe.is_judged else None

    async def evaluate(self, agent: Agent, problem: Problem, reward: Reward | None = None) -> Prediction:
        """Return `predict`'s result with its reward and transcript, or a prediction that says why it failed.

        Pass `evaluation_reward`'s result as `reward`, so that it is not made again for each problem.
        """
        recorder = RecordingAgent(agent.engine, agent.env, agent.temperature)
        try:
            # The same seed at every step, so that evaluations can be compared problem by problem.
            async with recorder.on(problem, derive_seed(0, "evaluation", problem.id)) as agent:
                prediction = await self.predict(agent, problem)
        except (Outage, UnfitProblem) as error:
            return self.failed(problem, str(getattr(error, "cause", error)))
        if not (paths := recorder.first_attempts()):
            return prediction
        prediction = replace(prediction, transcript=transcript_of(paths[0], self._decoder))
        if not (reward := reward or self.evaluation_reward({})):
            return prediction
        try:
            scores = await together(reward.score(problem, path) for path in paths)
        except (InputError, RunError):
            raise
        except Exception as error:  # As in training, a reward that raises is an outage, and never a 0.
            if prediction.em is not None or problem.code:  # The task's own scores do not depend on it.
                return replace(prediction, reward_error=_reward_failure(error))
            return replace(prediction, error=_reward_failure(error))
        names = dict.fromkeys(name for each in scores for name in each.parts if self.recipe.has_own_reward)
        parts = {name: fmean(each.parts[name] for each in scores if name in each.parts) for name in names}
        return replace(prediction, reward=fmean(each.value for each in scores), reward_parts=parts or None)

    async def judge(self, judge: Judge, predictions: Sequence[Prediction]) -> list[Prediction]:
        """Return the predictions with the LLM judge's verdicts."""
        return await judge_all(judge, predictions, self.recipe.matching)

    def failed(self, problem: Problem, reason: str) -> Prediction:
        """Return the prediction for a problem that could not be put to the agent. No metric counts it."""
        return Prediction.of(problem, error=reason, scores={})

    def correctness(self, predictions: Sequence[Prediction]) -> float | None:
        """Return the validation score that BAPO's stage follows, if the task has one."""
        return None

    def evaluation_settings(self) -> dict[str, Any]:
        """Return what decides an evaluation's results, besides the weights, `env`, problems and judge."""
        return {}

    def problem_of(self, question: str) -> Problem:
        """Turn a user's words, from `ask` or the chat route, into a problem."""
        return Problem("asked", "0", question, ())

    async def solve(self, agent: Agent, problem: Problem, seed: int) -> list[list[Node]]:
        """Return the agent's attempts at a problem. The last holds its answer."""
        root = await agent.env.root(problem)
        return [[root, *await agent.finish(problem, [root], seed)]]

    def outcome_of(self, path: list[Node]) -> tuple[str | None, float | None]:
        """Return what `ask` reports of an episode: its answer, and any reward that the environment gave."""
        return self.answer_of(path[-1]), None

    # Reading nodes

    def answer_of(self, node: Node) -> str | None:
        """Return the answer that an episode's last node gives."""
        return node.info.get("answer")

    def tool_calls(self, node: Node) -> list[ToolCall]:
        """Return the calls that followed a node's action. Any other response to a valid action is one."""
        noted = node.info.get("calls")  # A user's notes may hold anything under this name.
        calls = [c for c in noted if isinstance(c, dict) and "name" in c] if isinstance(noted, list) else []
        if not calls:
            is_answered = node.info.get("well_formed") and node.observation_ids
            return [ToolCall("environment", {})] if is_answered else []
        return [
            ToolCall(
                str(call["name"]),
                given if isinstance(given := call.get("arguments", {}), dict) else {"text": given},
                {"text": call["result"], "is_error": call.get("is_error", False)}
                if "result" in call
                else None,
            )
            for call in calls
        ]

    def cost(self, nodes: Iterable[Node]) -> dict[str, int]:
        """Count what it took to sample some nodes."""
        nodes = list(nodes)
        return {
            "generated_tokens": sum(len(node.action_ids) for node in nodes),
            "tool_calls": sum(len(self.tool_calls(node)) for node in nodes),
        }

    def calls_made(self, nodes: Iterable[Node]) -> int:
        """Count the calls that some nodes of one group made, apart from those that a cache made needless."""
        calls = [call for node in nodes for call in self.tool_calls(node)]
        cached = [json.dumps([call.name, call.inputs], sort_keys=True) for call in calls if call.is_cached]
        return len(calls) - len(cached) + len(set(cached))

    def feedback(self, node: Node) -> str | None:
        """Return what `ask` shows after an action, if that is not the observation."""
        return None

    def revised_answer(self, root: Node) -> str | None:
        """Return the earlier answer that a prompt asks to revise. The report shows the difference."""
        return None

    # Showing problems

    @staticmethod
    def default_prompt(problem: Problem) -> str:
        """Return a problem's prompt, for `data check` with no recipe."""
        return problem.question

    @classmethod
    def problem_warnings(cls, problems: Sequence[Problem], recipe: Recipe | None) -> list[str]:
        """Return warnings about the problems themselves. `data check` asks too, and may have no recipe."""
        return []

    async def preview(self, env: Environment, problem: Problem) -> Node:
        """Return a problem's root without calling any tool."""
        return await env.root(problem)

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        """Return an episode with made-up turns, for `data check`. Only a stand-in retriever may be called."""
        action, observation = map(self._decoder.encode, ("A sample action.", "A sample observation."))
        first = Node(action_ids=action, observation_ids=observation)
        return [await self.preview(env, problem), first, Node(action_ids=action)]

    def sample_conversation(
        self, root: Node, turns: list[dict[str, Any]], tools: list[dict[str, Any]] | None = None
    ) -> list[Node]:
        """Return the episode in which `turns` follow a root's messages. A reasoning model thinks in each."""
        thinks = self._decoder.is_reasoning and getattr(self.recipe.env, "think", True)
        thought = {"reasoning_content": "A sample thought."} if thinks else {}
        # An assistant's message in the prompt is only read.
        messages = [each | {"weight": 0} for each in root.info["messages"]]
        messages += [each | thought if each["role"] == "assistant" else each for each in turns]
        transcript = Transcript(messages, tools, "The sample")
        return play_transcripts([transcript], self.recipe.env, self._decoder)[0]

    def score_of(self, prediction: Prediction) -> tuple[str, float | None]:
        """Return the label and the value of the score that the report shows beside one answer."""
        values = vars(prediction) | (prediction.scores or {})
        metric = next((each for each in self.metrics if values.get(each.name) is not None), self.metrics[0])
        return metric.label, values.get(metric.name)

    def describe_golds(self, golds: Sequence[str]) -> str:
        """Return the gold answers, as the report shows them."""
        return f"Accepted: {'; '.join(golds)}" if golds else ""


def _reward_failure(error: Exception) -> str:
    """Return why a prediction has no reward. Print the traceback, unless the error is an outage."""
    cause = getattr(error, "cause", error)  # Without the traceback that Ray adds.
    if isinstance(cause, Outage | UnfitProblem):
        return str(cause)
    print("".join(traceback.format_exception(error)))
    return (
        f"its reward raised {type(cause).__name__}: {redact(str(cause)):.200} "
        "(run.log has the traceback, and eval.reward=false evaluates without the reward)"
    )
