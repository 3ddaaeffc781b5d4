"""A mix's environment, expansion and reward. Each hands a problem to its member's own."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import chain

from raypipe.agent import Agent
from raypipe.data.mixing import out_of_mix
from raypipe.expansion.base import Expansion
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment, close_env, session_of
from raypipe.protocols.reward import Reward, Score
from raypipe.tree import Node, Tree
from raypipe.util.concurrency import together

MEMBER = "mix_task"  # the key of `Node.info` that names the node's member


@dataclass(frozen=True)
class MixEnv:
    """Plays no episode itself: its session is the environment of the problem's member."""

    members: Mapping[str, Environment]

    def session(self, problem: Problem, seed: int) -> AbstractAsyncContextManager[Environment]:
        name, own = out_of_mix(problem)
        return session_of(self.members[name], own, seed)

    async def close(self) -> None:
        await together(map(close_env, self.members.values()))


@dataclass(frozen=True)
class MixExpansion:
    """Grows a problem's trees as its member does, and notes the member on every node."""

    members: Mapping[str, Expansion]

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        name, own = out_of_mix(problem)
        trees: list[Tree] = []
        try:
            trees = await self.members[name].grow(agent, own, seed)
            return trees
        finally:  # The cost of the nodes that are in no tree is counted too, even after a failure.
            for node in chain(*(tree.nodes for tree in trees), agent.log.nodes if agent.log else ()):
                node.info = node.info | {MEMBER: name}


@dataclass(frozen=True)
class MixReward:
    """Scores a path with its member's reward."""

    members: Mapping[str, Reward]

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        name, own = out_of_mix(problem)
        return await self.members[name].score(own, path)
