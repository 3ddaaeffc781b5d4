"""Lets any expansion fork an existing agent, by replaying its calls, and leaves out the episodes that fail.

An expansion takes it that each episode continues the path that it asked for. An agent's may leave that path
early, or fail. So the expansion works on its own trees, and the real ones are built from what was played.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from raypipe.agent import Agent
from raypipe.expansion.base import Expansion
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.tasks.agent.env import AgentEnv
from raypipe.tasks.agent.pool import EpisodeFailed
from raypipe.tasks.agent.recorder import Exchange
from raypipe.tree import Node, Tree
from raypipe.util.errors import InputError, Outage

NO_REWARD = "the agent returned no reward, and env.default_reward is not set"


@dataclass(frozen=True)
class _Played:
    """Where a node really is."""

    node: Node
    before: Node  # its parent, or a root
    exchange: Exchange


@dataclass
class _GroupEnv:
    """The environment of one group. It remembers the call and the real parent of each node."""

    env: AgentEnv
    played: dict[int, _Played] = field(default_factory=dict)  # by the `id` of the node
    episodes: int = 0  # that did not fail
    failures: list[str] = field(default_factory=list)

    async def root(self, problem: Problem) -> Node:
        return await self.env.root(problem)

    async def play(self, agent: Agent, problem: Problem, path: list[Node], seed: int) -> list[Node]:
        path = self.real_path(path[-1]) or path[:1]
        record = [self.played[id(node)].exchange for node in path[1:]]
        if record and not self.env.config.replay:
            raise InputError(
                "The expansion forks the agent, which runs its tools again. Set env.replay=true."
            )
        try:
            new, exchanges = await self.env.run(agent, problem, seed, path, record)
        except EpisodeFailed as error:
            self.failures.append(str(error))
            return [self._stand_in()]
        self.episodes += 1
        if not path[0].observation_ids:
            path[0].observation_ids, path[0].info = new[0].observation_ids, new[0].info | path[0].info
        shared = _shared_nodes(path, record, new, exchanges)
        real = path[:shared] + new[shared:]
        first_new = max(shared, 1)  # A root has no call of its own.
        for index, node in enumerate(real[first_new:], first_new):
            before, exchange = real[index - 1], exchanges[index - 1]
            self.played[id(node)] = _Played(node, before, exchange)
            node.info |= {"is_replayed": True} if exchange in record else {}
        real[-1].info |= _replay_notes(record, exchanges, is_early=shared < len(path))
        if not shared:
            self.env.warn(
                "first call", "the agent's first call differs between runs, so it cannot be forked."
            )
        if agent.log:
            agent.log.nodes += real[first_new:]
        return real[first_new:]

    def _stand_in(self) -> Node:
        """Return what the expansion gets for a failed episode. It may budget by the length of an episode."""
        lengths = [len(each.node.action_ids) for each in self.played.values()]
        length = sum(lengths) // self.episodes if lengths else self.env.config.max_action_tokens
        return Node(None, [0] * length, [0.0] * length, [0] * length, info={"messages": [], "failed": True})

    def real_path(self, node: Node) -> list[Node]:
        """Return the path that was played up to a node. It is empty for a root and for a failed episode."""
        path = [node]
        while played := self.played.get(id(path[-1])):
            path.append(played.before)
        return path[::-1] if len(path) > 1 else []


def _shared_nodes(
    path: list[Node], record: list[Exchange], new: list[Node], exchanges: list[Exchange]
) -> int:
    """Count the nodes of `path`, from its root, that a rerun repeated: each action, and the call after it."""
    for index, (old, node) in enumerate(zip(path, new[:-1], strict=False)):
        is_same_action = index == 0 or record[index - 1] is exchanges[index - 1]
        is_same_call = (old.observation_ids, old.context_kept) == (node.observation_ids, node.context_kept)
        if not (is_same_action and is_same_call):
            return index
    return min(len(path), len(new) - 1)


def _replay_notes(record: list[Exchange], exchanges: list[Exchange], is_early: bool) -> dict[str, Any]:
    """Return what a leaf records of the replay that led to it."""
    replayed = [each for each in exchanges if each in record]
    return (
        {
            "replayed_tokens": sum(len(each.completion.ids) for each in replayed),
            "replayed_tool_calls": sum(len(each.reply.message.get("tool_calls", ())) for each in replayed),
            "forked_early": is_early,
        }
        if record
        else {}
    )


@dataclass(frozen=True)
class Replaying:
    """Wraps an expansion, so that it can grow an existing agent's trees."""

    expansion: Expansion
    # Says whether the episode that ends in a node has a reward.
    can_score: Callable[[AgentEnv, Problem, Node], bool]

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        assert isinstance(agent.env, AgentEnv)
        env, lowest = _GroupEnv(agent.env), 0.0

        async def reward_of(path: list[Node]) -> float:
            nonlocal lowest
            if not ((real := env.real_path(path[-1])) and self.can_score(env.env, problem, real[-1])):
                return lowest  # It only steers the expansion, and is never stored.
            reward = await agent.score(real)
            lowest = min(lowest, reward)
            return reward

        stand_in = replace(agent, env=cast(Environment, env), reward_of=reward_of)
        trees = [
            real
            for tree in await self.expansion.grow(stand_in, problem, seed)
            for real in _real_trees(tree, env)
        ]
        leaves = [node for tree in trees for node in tree.nodes if node.kept]
        for leaf in leaves:
            if not self.can_score(env.env, problem, leaf):
                leaf.kept = False
                env.failures.append(NO_REWARD)
        if not any(leaf.kept for leaf in leaves):
            raise Outage(env.failures[0] if env.failures else "the expansion kept no episode of the agent")
        if env.failures:
            trees[0].nodes[0].info["failed_episodes"] = env.failures
            env.env.warn(env.failures[0][:24], f"an episode is left out of its group, as {env.failures[0]}.")
        return trees


def _real_trees(planned: Tree, env: _GroupEnv) -> list[Tree]:
    """Return the trees that were really played: one, unless the agent's first call varies."""
    trees: list[Tree] = []
    places: dict[int, tuple[Tree, int]] = {}
    for node in planned.nodes[1:]:
        if not (played := env.played.get(id(node))):
            continue
        for each in env.real_path(played.node):  # An expansion need not have attached every ancestor.
            if id(each) in places:
                continue
            if id(each) in env.played:
                tree, parent = places[id(env.played[id(each)].before)]
                places[id(each)] = tree, tree.attach(parent, [each])
            else:
                trees.append(Tree([each], planned.origin))
                places[id(each)] = trees[-1], 0
    return trees
