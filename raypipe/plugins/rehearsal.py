"""Tries a recipe's plug-ins together, with no Ray and no model's weights."""

import asyncio
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raypipe.agent import Agent
from raypipe.config.loading import load_recipe
from raypipe.config.mix import require_one_task
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.engine import Completion, Request
from raypipe.protocols.environment import close_env
from raypipe.protocols.reward import EarlyScores, score_paths
from raypipe.services.base import running, tools_of
from raypipe.tasks.families import make_task
from raypipe.tasks.user_code.advantage import advantage_rule
from raypipe.tree import Group
from raypipe.util.errors import InputError

Policy = Callable[[str, random.Random], str]


class _ScriptedEngine:
    """An engine that gets its completions from a `Policy` function, in place of a model."""

    def __init__(self, tokenizer: Tokenizer, policy: Policy) -> None:
        self._tokenizer, self._policy = tokenizer, policy

    async def generate(self, request: Request) -> Completion:
        text = self._policy(self._tokenizer.decode(request.prompt_ids), random.Random(request.seed))
        # Like a model, and unlike outside text, a policy may write control tokens.
        ids, ends = self._tokenizer.pretrained.encode(text, add_special_tokens=False), self._tokenizer.eos_ids
        length = next((index + 1 for index, token in enumerate(ids) if token in ends), len(ids))
        ids = ids[: min(length, request.max_tokens)] or [min(ends)]
        return Completion(ids, [0.0] * len(ids), [0] * len(ids), "length" if length > len(ids) else "stop")


def rehearse(recipe: str, problem: Problem, policy: Policy, overrides: Sequence[str] = ()) -> Group:
    """Grow and score one group, and set its advantages. `policy` stands in for the model: text to action."""
    loaded = load_recipe(recipe, overrides)
    require_one_task(loaded.members)
    if loaded.is_judged or loaded.reward.kind == "learned":
        raise InputError("A rehearsal serves no judge and no reward model. Choose another reward for it.")
    task, tokenizer = make_task(loaded), Tokenizer.of(loaded.model)
    engine: Any = _ScriptedEngine(tokenizer, policy)
    tools = tools_of(task.services())

    async def play() -> Group:
        reward = task.make_reward({})
        early = EarlyScores(partial(reward.score, problem))
        async with running(tools) as calls:
            env, temperature = task.make_env(tokenizer, calls), loaded.generator.temperature
            agent = Agent(engine, env, temperature, reward_of=early.reward_of)
            try:
                async with agent.on(problem, loaded.run.seed) as agent:
                    trees = await task.make_expansion().grow(agent, problem, loaded.run.seed)
            finally:
                await close_env(env)
        group = Group(0, problem.dataset, problem.id, 0, trees)
        early.store(group)
        await score_paths(reward, problem, group.unscored_paths())
        advantage_rule(loaded)(group)
        return group

    task.check_template()
    for tool in tools.values():
        tool.check()
    return asyncio.run(play())
