"""Forks by outcome: an expansion that spends tokens on a problem only until a path succeeds."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from raypipe.agent import Agent
from raypipe.config.method import OutcomeConfig
from raypipe.expansion.fork_depths import DEPTHS, ForkDepths
from raypipe.problem import Problem
from raypipe.tree import Node, Tree
from raypipe.util.concurrency import together

FORK = "outcome_fork"  # the key of a leaf's `info` that says why its path was sampled
_MIN_COST = 1 - DEPTHS[-1]  # of a fork, in chains. It bounds a group's size if the last turns are very short.
_LOPSIDED = 4  # A success is rare if it is that of one path in this many, or more.


@dataclass(frozen=True)
class _Path:
    """A scored path of a growing group."""

    tree: Tree
    ids: list[int]  # of its nodes, from the root
    reward: float
    tokens: int  # that were generated after its fork
    number: int  # in its group. Notes name a path by it, since a task may renumber the nodes.

    @property
    def turns(self) -> int:
        return len(self.ids) - 1

    def note(self, **facts: Any) -> None:
        """Record on the leaf how the path came about, for the report."""
        leaf = self.tree.nodes[self.ids[-1]]
        leaf.info = leaf.info | {FORK: {"number": self.number, **facts}}


@dataclass
class _Grower:
    """Samples, scores and attaches the paths of one group."""

    agent: Agent
    problem: Problem
    rng: random.Random
    trees: list[Tree] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)

    async def sample(self, forks: Sequence[tuple[_Path | None, int]]) -> list[_Path]:
        """Continue each path after that many of its turns. After none, that is a chain in a new tree."""
        starts = [
            (path.tree, path.ids[: turns + 1]) if path and turns else (await self._new_tree(), [0])
            for path, turns in forks
        ]
        ends = await together(
            self._finish(tree.path(ids[-1]), self.rng.getrandbits(63)) for tree, ids in starts
        )
        paths = []
        for (tree, ids), (chain, reward) in zip(starts, ends, strict=True):
            leaf = tree.attach(ids[-1], chain)
            tree.nodes[leaf].kept = True
            tokens = sum(len(node.action_ids) for node in chain)
            added = range(leaf - len(chain) + 1, leaf + 1)
            paths.append(_Path(tree, [*ids, *added], reward, tokens, next(self.numbers)))
        return paths

    async def _new_tree(self) -> Tree:
        self.trees.append(tree := Tree([await self.agent.env.root(self.problem)]))
        return tree

    async def _finish(self, start: list[Node], seed: int) -> tuple[list[Node], float]:
        chain = await self.agent.finish(self.problem, start, seed)
        return chain, await self.agent.score(start + chain)


class OutcomeForks:
    """An expansion that starts with one chain, and adds forks until one succeeds.

    It learns how deep to fork from all the groups that it grows.
    """

    def __init__(self, config: OutcomeConfig) -> None:
        self._config, self._depths = config, ForkDepths()

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        grower = _Grower(agent, problem, random.Random(seed))
        paths = await self._find_success(grower)
        successes = list(filter(self._is_success, paths))
        if len(paths) >= _LOPSIDED and len(successes) == 1:
            await self._refine(grower, *successes)
        return grower.trees

    async def _find_success(self, grower: _Grower) -> list[_Path]:
        """Sample rounds of forks until some path has succeeded, or the budget is spent."""
        rng, paths, spent = grower.rng, await grower.sample([(None, 0)]), 1.0
        paths[0].note()
        while True:
            count = min(len(paths), self._config.paths)
            sources = [(rng.choice(paths), self._depths.choose(rng)) for _ in range(count)]
            forks = await grower.sample([(path, int(depth * path.turns)) for path, depth in sources])
            paths += forks
            for (source, depth), fork in zip(sources, forks, strict=True):
                spent += (cost := max(_MIN_COST, fork.tokens / paths[0].tokens))
                why = "success" if self._is_success(source) else "failure"
                fork.note(source=source.number, why=why, depth=depth)
                if not self._is_success(source):
                    self._depths.record(depth, cost, self._is_success(fork))
            if any(map(self._is_success, paths)) or spent >= self._config.budget:
                return paths

    def _is_success(self, path: _Path) -> bool:
        # Not just a higher reward: stopping at points for form teaches a safe and useless answer.
        return path.reward >= self._config.success

    async def _refine(self, grower: _Grower, rare: _Path) -> None:
        """Fork from a group's only success, and bisect its turns until the continuations are mixed."""
        low, high = 0, rare.turns
        for _ in range(self._config.refinements):
            if (turns := (low + high) // 2) == low:
                return
            forks = await grower.sample([(rare, turns)] * self._config.paths)
            for fork in forks:
                fork.note(source=rare.number, why="refinement", depth=turns / rare.turns)
            repeats = sum(map(self._is_success, forks))
            if 0 < repeats < len(forks):
                return
            # If every continuation succeeds, the success was decided before the fork.
            low, high = (low, turns) if repeats else (turns, high)
