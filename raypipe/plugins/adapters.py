"""A user's tool, reward, environment or expansion rule, behind our own interfaces and checked."""

import asyncio
import inspect
import json
import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

from raypipe.agent import Agent
from raypipe.config.method import PluginEnvConfig
from raypipe.config.plugin import PluginConfig
from raypipe.data.problem import Passage, Problem
from raypipe.data.records import whole_characters
from raypipe.envs.base import Outcome, prompt_node
from raypipe.errors import InputError
from raypipe.plugins.episode import Episode, Reply
from raypipe.plugins.loading import load_plugin
from raypipe.rewards.base import Score
from raypipe.secrets import redact
from raypipe.tree import Node, Tree, tokens_of

if TYPE_CHECKING:
    from raypipe.text import Codec


async def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    """One that blocks runs in a thread."""
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    result = await asyncio.to_thread(method, *arguments)
    return await result if inspect.isawaitable(result) else result


def _wrong(config: PluginConfig, method: str, result: object, wanted: str) -> InputError:
    shown = redact(repr(result))[:100]
    return InputError(f"`{method}` of the plug-in {config.file} returned {shown}, and not {wanted}.")


class PluginTool:
    def __init__(self, config: PluginConfig) -> None:
        self._config, self._tool = config, load_plugin(config, "retriever")

    async def search(self, query: str) -> list[Passage]:
        result = await _call(self._tool.search, query)
        found = [result] if isinstance(result, str | Passage) else result
        if not isinstance(found, list | tuple) or not all(isinstance(each, str | Passage) for each in found):
            raise _wrong(self._config, "search", result, "a text, or a list of texts or Passages")
        return [Passage("", "", whole_characters(each)) if isinstance(each, str) else each for each in found]


class PluginReward:
    def __init__(self, config: PluginConfig, codec: "Codec") -> None:
        self._config, self._codec, self._reward = config, codec, load_plugin(config, "reward")

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        episode = Episode(
            [self._codec.decode_action(node.action_ids) for node in path[1:]],
            [self._codec.decode(node.observation_ids) for node in path[1:]],
            [dict(node.info) for node in path[1:]],
            path[-1].info.get("answer", path[-1].info.get("code")),
        )
        result = await _call(self._reward.score, problem, episode)
        score = result if isinstance(result, Score) else Score(result, {})
        if not all(
            isinstance(each, Real) and math.isfinite(each) for each in (score.value, *score.parts.values())
        ):
            raise _wrong(self._config, "score", result, "a finite number, or a Score of those")
        return Score(float(score.value), {str(name): float(part) for name, part in score.parts.items()})


class PluginEnv:
    def __init__(self, config: PluginEnvConfig, codec: "Codec") -> None:
        self._config, self._codec, self._env = config, codec, load_plugin(config, "env")
        stop = getattr(self._env, "stop", ())
        self.stop: tuple[str, ...] = (stop,) if isinstance(stop, str) else tuple(stop)
        self.max_action_tokens = config.max_action_tokens

    async def root(self, problem: Problem) -> Node:
        has_prompt = hasattr(self._env, "prompt")
        prompt = await _call(self._env.prompt, problem) if has_prompt else problem.prompt or problem.question
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, list | tuple) or not messages:
            raise _wrong(self._config, "prompt", prompt, "a text or a list of chat messages")
        info = {"question": problem.question, "answers": list(problem.answers)}
        return prompt_node(self._codec.encode_chat(messages), info, self._config)

    async def step(self, problem: Problem, path: list[Node], action_ids: list[int]) -> Outcome:
        config, written = self._config, [*(node.action_ids for node in path[1:]), action_ids]
        reply = await _call(self._env.step, problem, [self._codec.decode_action(ids) for ids in written])
        if not isinstance(reply, Reply):
            raise _wrong(config, "step", reply, "a Reply")
        try:
            info = json.loads(json.dumps(reply.notes)) | {"well_formed": bool(reply.well_formed)}
        except (TypeError, ValueError):
            raise _wrong(config, "step", reply, "a Reply whose notes JSON can hold") from None
        if reply.answer is not None:
            return Outcome(info | {"answer": str(reply.answer)}, done=True)
        if len(path) > config.max_turns:
            return Outcome(info, done=True, limit="turn_limit")
        room = config.max_context_tokens - config.max_action_tokens - len(tokens_of(path)) - len(action_ids)
        if room < 1:
            return Outcome(info, done=True, limit="context_limit")
        ids = self._codec.encode(whole_characters(str(reply.observation)))
        room = min(room, config.max_observation_tokens)
        return Outcome(info | {"truncated": len(ids) > room}, ids[:room])


class PluginExpansion:
    def __init__(self, config: PluginConfig) -> None:
        self._config, self._rule = config, load_plugin(config, "expansion")

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        trees = await _call(self._rule.grow, agent, problem, seed)
        if not (isinstance(trees, list) and all(isinstance(tree, Tree) and tree.nodes for tree in trees)):
            raise _wrong(self._config, "grow", trees, "a list of Trees")
        kept = [node for tree in trees for node in tree.nodes if node.kept]
        if not kept or not all(node.action_ids for node in kept):
            raise InputError(
                f"The plug-in {self._config.file} must set `kept` on some leaves, and on no root."
            )
        if len({id(node) for tree in trees for node in tree.nodes[1:]}) < sum(
            len(t.nodes) - 1 for t in trees
        ):
            raise InputError(f"The plug-in {self._config.file} attached a node twice.")
        return trees
