"""The interface of a reward, and the scoring of a group's paths with one."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from raypipe.problem import Problem
from raypipe.tree import Group, Node
from raypipe.util.concurrency import together
from raypipe.util.errors import InputError
from raypipe.util.shared_calls import SharedCalls


@dataclass(frozen=True)
class Score:
    """A path's reward, with its named components."""

    value: float
    parts: dict[str, float]


class Reward(Protocol):
    """A reward function over finished paths."""

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        """Return a finished path's reward. Raise Outage if it cannot be determined."""


async def score_group(reward: Reward, problem: Problem, group: Group) -> None:
    """Score the group's kept paths concurrently, and store each reward on its path's leaf."""
    await score_paths(reward, problem, group.kept_paths())


async def score_paths(reward: Reward, problem: Problem, paths: list[list[Node]]) -> None:
    scores = await together(reward.score(problem, path) for path in paths)
    for path, score in zip(paths, scores, strict=True):
        path[-1].reward, path[-1].reward_parts = score.value, score.parts


class EarlyScores:
    """The rewards that an expansion asks for while it grows a group. Each path is scored once."""

    def __init__(self, score: Callable[[list[Node]], Awaitable[Score]]) -> None:
        self._score = score
        self._paths: dict[int, list[Node]] = {}  # by the `id` of their leaves, which this keeps from reuse
        self._scores: dict[int, Score] = {}
        self._shared = SharedCalls(self._look_up, remembers=False)

    async def reward_of(self, path: list[Node]) -> float:
        if not path or path[0].action_ids:
            raise InputError(
                "agent.score needs a whole path, which starts at its root, as `tree.path` gives."
            )
        self._paths.setdefault(id(path[-1]), list(path))
        return (await self._shared(id(path[-1]))).value

    def store(self, group: Group) -> None:
        """Store the known rewards on the group's kept leaves, and leave the other leaves with none.

        A reward counts only if it was asked for with the very path that is trained.
        """
        for path in group.kept_paths():
            leaf = path[-1]
            score = self._scores.get(id(leaf)) if self._paths.get(id(leaf)) == path else None
            leaf.reward, leaf.reward_parts = (score.value, score.parts) if score else (None, None)

    async def _look_up(self, leaf: int) -> Score:
        if leaf not in self._scores:
            self._scores[leaf] = await self._score(self._paths[leaf])
        return self._scores[leaf]
