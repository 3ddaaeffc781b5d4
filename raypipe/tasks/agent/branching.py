"""Lets any expansion fork an existing agent, by replaying its calls, and leaves out the episodes that fail.

An expansion takes it that each episode continues the path that it asked for. An agent's may leave that path
early, or fail. So the expansion works on its own trees, and the real ones are built from what was played.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raypipe.agent import Agent
from raypipe.expansion.base import Expansion
from raypipe.problem import Problem
from raypipe.tasks.agent.env import AgentEnv
from raypipe.tasks.agent.pool import EpisodeFailed
from raypipe.tasks.agent.recorder import Exchange
from raypipe.tree import Node, Tree
from raypipe.util.errors import InputError, Outage

_FAILED_SCORE = -1e9  # what an expansion is told of a failed episode. It is never stored or trained on.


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
            new, exchanges = await self.env.run(agent, problem, seed, record)
        except EpisodeFailed as error:
            self.failures.append(str(error))
            return [
                Node(action_ids=[0], info={"messages": []})
            ]  # It stands in for the episode, until pruned.
        if not path[0].observation_ids:
            path[0].observation_ids, path[0].info = new[0].observation_ids, new[0].info | path[0].info
        shared = _shared_nodes(path, record, new, exchanges)
        real = path[:shared] + new[shared:]
        for before, node, exchange in list(zip(real, real[1:], exchanges, strict=False))[
            max(shared - 1, 0) :
        ]:
            self.played[id(node)] = _Played(node, before, exchange)
            node.info |= {"is_replayed": True} if exchange in record else {}
        real[-1].info |= _replay_notes(record, exchanges, is_early=shared < len(path))
        if not shared:
            self.env.warn(
                "first call", "the agent's first call differs between runs, so it cannot be forked."
            )
        if agent.log:
            agent.log.nodes += real[max(shared, 1) :]
        return real[max(shared, 1) :]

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
    can_score: Callable[[Problem, Node], bool]  # whether the reward can score an episode that gave none

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        assert isinstance(agent.env, AgentEnv)
        env = _GroupEnv(agent.env)

        async def reward_of(path: list[Node]) -> float:
            real = env.real_path(path[-1])
            return await agent.score(real) if real and self.can_score(problem, real[-1]) else _FAILED_SCORE

        planned = await self.expansion.grow(replace(agent, env=env, reward_of=reward_of), problem, seed)  # type: ignore[arg-type]
        trees = [tree for each in planned for tree in _real_trees(each, env)]
        leaves = [node for tree in trees for node in tree.nodes if node.kept]
        # An answer's score and the agent's own rewards are on different scales, and must not be compared.
        has_own_rewards = any("reward" in leaf.info for leaf in leaves)
        for leaf in leaves:
            if "reward" not in leaf.info and (has_own_rewards or not self.can_score(problem, leaf)):
                leaf.kept = False
                env.failures.append("the agent returned no reward")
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
