"""Forks by outcome: an expansion that spends tokens on a problem only until a path succeeds."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from raypipe.agent import Agent
from raypipe.config.method import OutcomeConfig
from raypipe.expansion.fork_depths import DEPTHS, ForkDepths
from raypipe.problem import Problem
from raypipe.tree import Node, Tree
from raypipe.util.concurrency import together

_MIN_COST = 1 - DEPTHS[-1]  # of a fork, in chains. It bounds a group's size if the last turns are very short.
_LOPSIDED = 4  # A success is rare if it is that of one path in this many, or more.


@dataclass(frozen=True)
class _Path:
    """A scored path of a growing group."""

    tree: Tree
    ids: list[int]  # of its nodes, from the root
    reward: float
    start: int  # the id of the first node after its fork
    tokens: int  # that were generated after its fork

    @property
    def turns(self) -> int:
        return len(self.ids) - 1


@dataclass
class _Grower:
    """Samples, scores and attaches the paths of one group."""

    agent: Agent
    problem: Problem
    rng: random.Random
    trees: list[Tree] = field(default_factory=list)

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
            start = leaf - len(chain) + 1
            paths.append(_Path(tree, [*ids, *range(start, leaf + 1)], reward, start, tokens))
        return paths

    def note(self, fork: _Path, source: _Path, why: str, depth: float) -> None:
        """Record a fork's reason for the report. It goes on the root, whose notes no reward is given."""
        tree = next(number for number, each in enumerate(self.trees) if each is source.tree)
        reason = {"node": fork.start, "source": f"{tree}.{source.ids[-1]}", "why": why, "depth": depth}
        root = fork.tree.nodes[0]
        root.info = root.info | {"forks": [*root.info.get("forks", ()), reason]}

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
        while True:
            count = min(len(paths), self._config.paths)
            sources = [(rng.choice(paths), self._depths.choose(rng)) for _ in range(count)]
            forks = await grower.sample([(path, int(depth * path.turns)) for path, depth in sources])
            paths += forks
            for (source, depth), fork in zip(sources, forks, strict=True):
                spent += (cost := max(_MIN_COST, fork.tokens / paths[0].tokens))
                grower.note(fork, source, "success" if self._is_success(source) else "failure", depth)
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
                grower.note(fork, rare, "refinement", turns / rare.turns)
            repeats = sum(map(self._is_success, forks))
            if 0 < repeats < len(forks):
                return
            # If every continuation succeeds, the success was decided before the fork.
            low, high = (low, turns) if repeats else (turns, high)
