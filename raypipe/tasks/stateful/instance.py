"""One object of a user's environment class, with its results checked."""

import asyncio
import json
import sys
from collections.abc import Callable, Coroutine
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from raypipe.config.env import StatefulEnvConfig
from raypipe.problem import Problem
from raypipe.tasks.user_code.adapters import is_finite, plain_text, wrong_result
from raypipe.tasks.user_code.calls import SameThreadCalls
from raypipe.tasks.user_code.episode import Reply, info_of
from raypipe.tasks.user_code.loading import load_plugin
from raypipe.util.errors import InputError
from raypipe.util.secrets import each_text, redact

_MESSAGES = "a text, or a list of chat messages that each have a `role` and a text as `content`"
_FIELDS = ("messages", "replayed_steps", "reward", "state_id")  # what this family adds to a node's `info`


@dataclass(frozen=True)
class Step:
    """What a reset or an action gave. Two are equal if their messages, reward and `done` are."""

    messages: list[dict[str, Any]]
    reward: float = 0.0
    done: bool = False
    info: dict[str, Any] = field(default_factory=dict, compare=False)


class Instance:
    """A live environment. It is made in the background, so `close` reaches it even if its caller has left."""

    def __init__(
        self, config: StatefulEnvConfig, call: SameThreadCalls, making: Coroutine[Any, Any, Any]
    ) -> None:
        self._config, self._call, self._made = config, call, asyncio.create_task(making)
        self._closing: asyncio.Task[None] | None = None

    async def reset(self, problem: Problem, seed: int) -> Step:
        # A copy, since an environment may keep a part of the row as its state.
        result = await self._call((await self._env()).reset, deepcopy(problem), seed)
        if not (messages := _messages_of(result)):
            raise wrong_result(self._config, "reset", result, _MESSAGES)
        return Step(messages)

    async def step(self, action: str) -> Step:
        reply = await self._call((await self._env()).step, action)

        def wrong(wanted: str) -> InputError:
            return wrong_result(self._config, "step", reply, wanted)

        if not isinstance(reply, Reply):
            raise wrong("a Reply")
        if not is_finite(reply.reward):
            raise wrong("a Reply whose reward is a finite number")
        if not (is_finite(reply.done) and reply.done in (True, False)):
            raise wrong("a Reply whose `done` is True or False")
        if not isinstance(notes := _as_json(reply.notes), dict):
            raise wrong("a Reply whose notes JSON can hold")
        is_done = bool(reply.done) or reply.answer is not None
        if not (messages := _messages_of(reply.observation)) and not is_done:
            raise wrong(f"a Reply whose observation is {_MESSAGES}")
        info = info_of(notes, _FIELDS)
        info |= {"well_formed": bool(reply.well_formed), "reward": float(reply.reward)}
        if reply.answer is not None:
            info["answer"] = plain_text(reply.answer)
        return Step(messages, float(reply.reward), is_done, info)

    @property
    def can_fork(self) -> bool:
        """Return whether it has `fork`. That is known once it has been reset or stepped."""
        return callable(getattr(self._made.result(), "fork", None))

    def fork(self) -> "Instance":
        """Return a copy in the same state. It shares this one's thread, since that is where it is made."""
        return Instance(self._config, self._call, self._forked())

    def close(self) -> asyncio.Task[None]:
        """Start closing, unless that has begun, and return the task that does it. The task never raises."""
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _env(self) -> Any:
        return await asyncio.shield(self._made)

    async def _forked(self) -> Any:
        env = await self._env()
        copy = await self._call(env.fork)
        if copy is env or not hasattr(copy, "step"):
            raise wrong_result(self._config, "fork", copy, "a new environment in the same state")
        return copy

    async def _close(self) -> None:
        (env,) = await asyncio.gather(self._made, return_exceptions=True)
        if isinstance(env, BaseException) or not hasattr(env, "close"):
            return
        try:
            await self._call(env.close)
        except Exception as error:  # The rewards are already known, so the episode still counts.
            cause = redact(f"{type(error).__name__}: {error}")
            print(f"`close` of the plug-in {self._config.file} failed. {cause}", file=sys.stderr)


def instance_maker(config: StatefulEnvConfig, seconds: float | None) -> Callable[[], Instance]:
    """Load the user's class, and return a function that makes one instance. `seconds` limits each call."""
    construct = load_plugin(config, "env")

    def make() -> Instance:
        call = SameThreadCalls(config.file, seconds)
        return Instance(config, call, call(construct))

    return make


def _messages_of(observation: Any) -> list[dict[str, Any]]:
    """Return an observation as chat messages, or [] if it is neither a text nor a list of those."""
    messages = _as_json(
        [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    )
    are_messages = isinstance(messages, list) and all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
        for each in messages
    )
    return messages if are_messages else []


def _as_json(value: Any) -> Any:
    """Return a copy in JSON's types, with its texts fit for a model to read, or None if there is none."""
    try:
        return each_text(plain_text, json.loads(json.dumps(value, default=lambda each: each.tolist())))
    except (AttributeError, TypeError, ValueError):  # Only NumPy's values and the like have `tolist`.
        return None
