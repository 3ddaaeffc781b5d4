"""The `env` section: a class for each task family, chosen by `env.kind`."""

from typing import Annotated, Any, ClassVar, Literal, Self, Union

from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt, TypeAdapter, model_validator

from raypipe.config.plugin import Command, PluginConfig, PluginFile
from raypipe.config.section import Section
from raypipe.config.tools import ToolConfig


class EnvConfig(Section):
    """The keys that every task family has, and what a family says about the rest of the recipe."""

    task: ClassVar[str]  # its Task, as `module:class`
    rewards: ClassVar[tuple[str, ...]] = ("answer", "correctness", "plugin")  # the default comes first
    uses: ClassVar[tuple[str, ...]] = ()  # `retriever`, `sandbox`, and the optional settings that it accepts

    kind: str
    max_action_tokens: PositiveInt = 500  # the most that the model writes in one turn
    max_observation_tokens: int = Field(500, ge=32)  # where an observation, or for code the feedback, is cut
    max_context_tokens: PositiveInt = 4096  # the most in a whole path, with its prompt

    @model_validator(mode="after")
    def _action_fits(self) -> Self:
        if self.max_action_tokens >= self.max_context_tokens:
            raise ValueError("max_action_tokens must be less than max_context_tokens")
        return self


def env_of_its_kind(value: Any, kinds: dict[str, type[EnvConfig]]) -> EnvConfig:
    """Validate an `env` section as the class that its `kind` names."""
    union: Any = Annotated[Union[*kinds.values()], Field(discriminator="kind")]
    return TypeAdapter(union).validate_python(value)


_FOR_QUESTIONS = ("boundary", "llm_judge", "data.world", "data.corpus")


class SearchEnvConfig(EnvConfig):
    task = "raypipe.tasks.search.task:SearchTask"
    uses = (*_FOR_QUESTIONS, "retriever", "warm_start", "warm_start.abstentions")

    # the agent searches, then answers; see docs/methods.md#the-search-environment
    kind: Literal["search"] = "search"
    # replaces all the built-in text before the question; a row's own `prompt` replaces both
    instructions: str | None = None
    dialect: Literal["search-r1", "bapo"] = "search-r1"  # whose prompt, tags and rules of form
    think: bool = True  # whether `<think>` is asked for and required; false also tells the chat template
    abstain: bool = False  # whether the built-in instructions offer "I don't know"
    max_turns: PositiveInt = 3  # searches or invalid actions before the last chance to answer


class CodeEnvConfig(EnvConfig):
    task = "raypipe.tasks.code.task:CodeTask"
    rewards = ("tests", "learned", "plugin")
    uses = ("sandbox", "data.functions", "expansion.kind=thompson", "warm_start")

    kind: Literal["code"] = "code"  # the agent writes or repairs a program; see docs/code.md
    instructions: str | None = None  # text to put before the problem
    think: bool = False  # whether text may come before the program; false also tells the chat template


class ChatEnvConfig(EnvConfig):
    task = "raypipe.tasks.chat.task:ChatTask"
    uses = _FOR_QUESTIONS

    kind: Literal["chat"] = "chat"  # the agent calls functions, then answers; see docs/agents.md
    tools: list[ToolConfig] = []  # the functions that it may call; see docs/tools.md
    instructions: str | None = None  # a system message, unless a row's own `prompt` has one
    think: bool = True  # whether a reasoning model's chat template may start a thought
    max_turns: PositiveInt = 3  # turns with tool calls before the last chance to answer


class PluginEnvConfig(PluginConfig, EnvConfig):
    task = "raypipe.tasks.plugin.task:PluginTask"
    uses = _FOR_QUESTIONS

    max_turns: PositiveInt = 3  # observations before the last chance to answer
    think: bool = True  # whether a reasoning model's chat template may start a thought


class StatefulEnvConfig(PluginConfig, EnvConfig):
    task = "raypipe.tasks.stateful.task:StatefulTask"
    rewards = ("sum", "plugin")
    uses = ("data.seeds",)
    is_made_for_each_episode = True

    # the agent acts in your environment, which has `reset` and `step`; see docs/stateful.md
    kind: Literal["stateful"] = "stateful"  # type: ignore[assignment]
    instructions: str | None = None  # a system message, before what `reset` returns
    max_turns: PositiveInt = 100  # the most actions in an episode
    think: bool = True  # whether a reasoning model's chat template may start a thought


class AgentEnvConfig(PluginFile, EnvConfig):
    task = "raypipe.tasks.agent.task:AgentTask"
    uses = ("llm_judge", "data.world")

    # your own program plays, and calls the model through an endpoint; see docs/your-agent.md
    kind: Literal["agent"] = "agent"  # type: ignore[assignment]
    # a Python file or package with `run(problem, base_url, api_key)`
    file: str | None = Field(None, min_length=1)  # type: ignore[assignment]
    command: Command = []  # in place of `file`, a program and its arguments
    replay: bool = False  # whether a fork may run the agent again, and so repeat its tool calls
    concurrency: PositiveInt = 32  # the episodes that each generator runs at once, each in its own process
    timeout_s: PositiveFloat = 300  # the longest that an episode may take, apart from waiting for the model
    max_calls: PositiveInt = 100  # the most calls of the model in an episode
    # for an agent that returns rewards: that of an episode which returns None or is stopped by a limit
    default_reward: FiniteFloat | None = None
    think: bool = True  # whether a reasoning model's chat template may start a thought

    @model_validator(mode="after")
    def _names_one_agent(self) -> Self:
        if bool(self.file) == bool(self.command):
            raise ValueError("an agent needs either `file` or `command`")
        return self


ENV_KINDS: dict[str, type[EnvConfig]] = {
    "search": SearchEnvConfig,
    "code": CodeEnvConfig,
    "stateful": StatefulEnvConfig,
    "plugin": PluginEnvConfig,
    "chat": ChatEnvConfig,
    "agent": AgentEnvConfig,
}
