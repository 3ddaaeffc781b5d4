"""A judge: scores finished groups and passes them to the queue."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from ray.actor import ActorHandle

from actors.workers.queue import Queue, Queued, Scored, Work
from raypipe.config.recipe import Recipe
from raypipe.flow.admission import Result
from raypipe.flow.timing import Timing
from raypipe.problem import Problem
from raypipe.protocols.reward import Score, score_paths
from raypipe.services.base import Calls
from raypipe.tasks.answers.boundary import is_barren
from raypipe.tasks.families import make_task
from raypipe.tree import Node
from raypipe.tree_arrow import from_streams, with_rewards
from raypipe.util.batching import Batcher
from raypipe.util.streams import redact_streams

_GATHER_S = 0.05
_MAX_GATHERED = 256


class Judge:
    """A stateless actor that computes rewards."""

    def __init__(self, recipe: Recipe, scorers: Calls, queue: ActorHandle[Queue]) -> None:
        redact_streams()
        self._task, self._queue = make_task(recipe), queue
        self._reward = self._task.make_reward(scorers)
        self._submit = Batcher(self._submit_together, _MAX_GATHERED)

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        """Score one path of a group that is still growing."""
        return await self._reward.score(problem, path)

    async def judge(self, work: Work, stream: bytes, timing: Timing, budget: Mapping[str, int]) -> None:
        """Score the paths that have no reward yet in a group's Arrow stream, and submit it to the queue."""
        started = time.monotonic()
        (group,) = from_streams([stream])
        await score_paths(self._reward, work.problem, group.unscored_paths())
        stream, cost = with_rewards(stream, group), self._task.cost(group.nodes())
        rewards = [leaf.reward or 0.0 for leaf in group.kept_leaves()]
        result = Result(group.oldest_version(), len(stream), is_barren(group), cost, rewards, budget)
        timing = replace(timing, judging=time.monotonic() - started)
        await self._submit((work.lease, result, Queued(stream, timing)))

    async def _submit_together(self, scored: list[Scored]) -> list[None]:
        """Submit groups in one call, and then let more gather: a call costs more than a group does."""
        await self._queue.submit.remote(scored)
        await asyncio.sleep(_GATHER_S)
        return [None] * len(scored)
