"""The interface of an environment."""

from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from raypipe.config.env import EnvConfig
from raypipe.problem import Problem
from raypipe.tree import Node
from raypipe.util.errors import UnfitProblem


@dataclass(frozen=True)
class Outcome:
    """The result of an action. A built-in reward sees the action's text only through `info`."""

    info: dict[str, Any]
    observation_ids: list[int] = field(default_factory=list)
    done: bool = False
    limit: str | None = None  # The limit that ended the episode, if one did.
    context_kept: int | None = None  # as in Node


class Environment(Protocol):
    """A task's prompts and tools. Any node can be continued any number of times.

    One that holds state also has `session(problem, seed)`. That is an async context manager, which yields the
    environment for all of one problem's episodes and afterwards frees what they held. Its async `close()`
    frees what the open sessions hold, when a job ends in the middle of them.

    One whose own program decides when the model is called has `play(agent, problem, path, seed)` in place of
    `step`. It returns what `Agent.finish` does.
    """

    stop: tuple[str, ...]
    max_action_tokens: int

    async def root(self, problem: Problem) -> Node:
        """Return the node that holds the prompt. Raise UnfitProblem if no action could follow it."""

    async def step(self, problem: Problem, path: list[Node], action_ids: list[int]) -> Outcome:
        """Carry out an action written after `path`. Raise Outage if a tool fails."""


def session_of(env: Environment, problem: Problem, seed: int) -> AbstractAsyncContextManager[Environment]:
    """Return the environment for one problem's episodes, as a context manager."""
    return env.session(problem, seed) if hasattr(env, "session") else nullcontext(env)


async def close_env(env: Environment) -> None:
    """Free whatever an environment still holds."""
    if hasattr(env, "close"):
        await env.close()


def prompt_node(ids: list[int], info: dict[str, Any], config: EnvConfig) -> Node:
    """Return a root node for a prompt. Raise UnfitProblem if the prompt leaves no room for an action."""
    if len(ids) + config.max_action_tokens > config.max_context_tokens:
        raise UnfitProblem("its prompt leaves no room for an action within env.max_context_tokens")
    return Node(observation_ids=ids, info=info)
