"""Tries a recipe's plug-ins together, with no Ray and no model's weights."""

import asyncio
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from raypipe.agent import Agent
from raypipe.data.problem import Problem
from raypipe.engines.base import Completion, Request
from raypipe.errors import InputError
from raypipe.rewards.base import score_group
from raypipe.tree import Group

if TYPE_CHECKING:
    from raypipe.text import Codec

Policy = Callable[[str, random.Random], str]


class _StandIn:
    def __init__(self, codec: "Codec", policy: Policy) -> None:
        self._codec, self._policy = codec, policy

    async def generate(self, request: Request) -> Completion:
        text = self._policy(self._codec.decode(request.prompt_ids), random.Random(request.seed))
        ids = self._codec.encode(text)[: request.max_tokens] or [min(self._codec.eos_ids)]
        return Completion(ids, [0.0] * len(ids), [0] * len(ids), "stop")


def rehearse(recipe: str, problem: Problem, policy: Policy, overrides: Sequence[str] = ()) -> Group:
    """One scored group. `policy` stands in for the model: given the text so far, it writes an action."""
    from raypipe.config.loading import load_recipe
    from raypipe.local_tools import local_tool
    from raypipe.method import Scorers, make_env, make_expansion, make_reward
    from raypipe.text import Codec

    loaded = load_recipe(recipe, overrides)
    if loaded.is_judged or loaded.reward.kind == "learned":
        raise InputError("A rehearsal serves no judge and no reward model. Choose another reward for it.")
    codec = Codec(loaded.model.name)
    engine: Any = _StandIn(codec, policy)

    async def play() -> Group:
        agent = Agent(engine, make_env(loaded.env, codec, local_tool(loaded)), loaded.generator.temperature)
        trees = await make_expansion(loaded.expansion).grow(agent, problem, loaded.run.seed)
        group = Group(0, problem.dataset, problem.id, 0, trees)
        await score_group(make_reward(loaded.reward, Scorers(), loaded.model.name), problem, group)
        return group

    return asyncio.run(play())
