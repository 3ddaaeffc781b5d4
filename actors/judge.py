"""A judge: scores finished groups and passes them to the queue."""

import time
from typing import Any

import pyarrow as pa

from actors.queue import Work
from raypipe.config.recipe import AnswerRewardConfig
from raypipe.method import make_reward
from raypipe.rewards.base import score_group
from raypipe.tree_arrow import from_table, to_table


class Judge:
    def __init__(self, config: AnswerRewardConfig, queue: Any) -> None:
        self._reward = make_reward(config)
        self._queue = queue

    async def judge(self, work: Work, table: pa.Table, seconds: dict[str, float]) -> None:
        started = time.monotonic()
        (group,) = from_table(table)
        await score_group(self._reward, work.problem, group)
        seconds = seconds | {"judging": time.monotonic() - started}
        await self._queue.submit.remote(work.lease, to_table([group]), group.oldest_version(), seconds)
