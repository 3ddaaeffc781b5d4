"""Finds out whether an environment can branch, and grows chains where it cannot."""

import asyncio
import sys
from collections.abc import Callable
from dataclasses import replace

from raypipe.agent import Agent
from raypipe.config.method import ChainsConfig, RandomExpansionConfig
from raypipe.config.recipe import Recipe
from raypipe.expansion.base import Expansion
from raypipe.expansion.random_branches import RandomBranches
from raypipe.problem import Problem
from raypipe.tasks.stateful.env import Diverged, StatefulEnv
from raypipe.tasks.stateful.instance import Instance, Step
from raypipe.tree import Tree
from raypipe.util.errors import InputError

_PROBE_ACTIONS = ("Hello.",) * 3


async def probe(make_instance: Callable[[], Instance], problem: Problem, seed: int) -> str | None:
    """Play a short episode twice. Return why the environment cannot branch, or None if it seems able to."""
    plays: list[list[Step]] = []
    for _ in range(2):
        instance = make_instance()
        try:
            plays.append(await _play(instance, problem, seed))
        finally:
            await asyncio.wait([instance.close()])
        if instance.can_fork:
            return None
    return None if plays[0] == plays[1] else "two plays of the same seed and actions went differently"


async def _play(instance: Instance, problem: Problem, seed: int) -> list[Step]:
    steps = [await instance.reset(problem, seed)]
    for action in _PROBE_ACTIONS:
        try:
            steps.append(await instance.step(action))
        except InputError:
            raise
        except Exception:  # It may still take every action that the model writes.
            break
        if steps[-1].done:
            break
    return steps


def wants_branches(recipe: Recipe) -> bool:
    config = recipe.expansion
    return config.rounds > 0 if isinstance(config, RandomExpansionConfig) else config.kind != "chains"


def chains_warning(recipe: Recipe, reason: str) -> str:
    """Return the warning that chains replace trees. Raise InputError if chains would teach nothing."""
    cause = f"The environment has no fork() and cannot be replayed: {reason}."
    if recipe.advantage == "tree":
        raise InputError(f"{cause} It can be trained only with chains, which need advantage=group.")
    return f"{cause} It is trained with {_chains(recipe)} chains for each problem, in place of trees."


def _chains(recipe: Recipe) -> int:
    """Return the number of paths that the recipe's trees would have trained."""
    config = recipe.expansion
    if not isinstance(config, RandomExpansionConfig):
        return ChainsConfig().chains
    return config.trees * config.kept_leaves


class TreesOrChains:
    """An expansion that grows `trees` until the probe or a replay fails, and chains from then on."""

    def __init__(self, trees: Expansion, recipe: Recipe) -> None:
        self._trees, self._recipe = trees, recipe
        self._probing, self._is_probed, self._can_branch = asyncio.Lock(), False, True

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        env = agent.env
        assert isinstance(env, StatefulEnv)
        async with self._probing:
            if not self._is_probed and (reason := await probe(env.make_instance, problem, env.seed)):
                self._use_chains(reason)
            self._is_probed = True
        if self._can_branch:
            try:
                # A session of their own, so that trees which are given up hold nothing while the chains run.
                async with env.session(problem, env.seed, keeps_forks=True) as session:
                    return await self._trees.grow(replace(agent, env=session), problem, seed)
            except Diverged as error:
                self._use_chains(str(error))
        chains = await RandomBranches(_chains(self._recipe)).grow(agent, problem, seed)
        for chain in chains:
            chain.nodes[0].info["is_fallback"] = True
        return chains

    def _use_chains(self, reason: str) -> None:
        if self._can_branch:
            print(f"Warning: {chains_warning(self._recipe, reason)}", file=sys.stderr)
        self._can_branch = False
