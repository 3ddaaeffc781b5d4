"""Our own generator and learner loops, around engines and an optimiser that only sleep."""

import asyncio
import random
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from actors.workers.events import GeneratorLinks, LearnerLinks
from actors.workers.generator import Generator
from raypipe.agent import Agent
from raypipe.launch.layout import Layout
from raypipe.learning.shortcuts import Shortcuts
from raypipe.problem import Problem
from raypipe.protocols.engine import NO_WEIGHTS
from raypipe.tasks.base import Task
from raypipe.tree import Node, Tree
from raypipe.util.concurrency import together

STEP_S = 10.0  # About what 32 H100s need for 512 such groups on a 7B model.
GROUP_S = 4.0  # The median. With sigma 0.3, hardly any takes longer than a step.
WEIGHT_BYTES = 256 << 20
_TOKENS = random.Random(0).choices(range(49_000), k=100_000)


class SleepingEngine:
    version, paused_s = NO_WEIGHTS, 0.0

    async def update_weights(self, version: int, buckets: Any, probe: None) -> None:
        assert sum([value.nbytes async for bucket in buckets for value in bucket.values()]) == WEIGHT_BYTES
        self.version = version


class SleepingExpansion:
    """Two trees of three paths, in 6,400 tokens: about a multi-hop group of Tree-GRPO's."""

    async def grow(self, agent: Agent, problem: Problem, seed: int) -> list[Tree]:
        rng, version = random.Random(seed), agent.engine.version
        await asyncio.sleep(GROUP_S * rng.lognormvariate(0, 0.3))

        def tokens(count: int) -> list[int]:
            return _TOKENS[(start := rng.randrange(len(_TOKENS) - count)) : start + count]

        def turn(read: int, **info: Any) -> Node:
            written = tokens(100), [-rng.random()] * 100, [version] * 100
            return Node(None, *written, tokens(read), "stop", info | {"well_formed": True}, kept=not read)

        trees = [Tree([Node(observation_ids=tokens(300))]) for _ in range(2)]
        for tree in trees:
            for parent, searches in ((0, 2), (1, 1), (2, 1)):
                chain = [turn(550, action="search", query="q") for _ in range(searches)]
                tree.attach(parent, [*chain, turn(0, action="answer", answer=rng.choice("ab"))])
        return trees


class Generators:
    """Several to a process."""

    def __init__(self, names: list[str], layout: Layout, links: GeneratorLinks) -> None:
        import actors.workers.weight_transfer  # noqa: F401 (A real generator waits for this at its start.)

        self._generators = [Generator(name, layout, links) for name in names]
        for generator in self._generators:
            vars(generator).update(_engine=SleepingEngine(), _env=None)

    async def run(self) -> None:
        with patch.object(Task, "make_expansion", lambda _: SleepingExpansion()):
            await together(generator.run() for generator in self._generators)


class SleepingLearner:
    shortcuts = Shortcuts(0)

    def __init__(self, *_: Any) -> None:
        import torch

        self._weights = {str(n): torch.ones(WEIGHT_BYTES // 16 // 4) for n in range(16)}

    def step(self, groups: Any, lr: float) -> dict[str, float]:
        time.sleep(STEP_S)
        return {"nonfinite": 0, "sampler_gap": 0.0}

    def weights(self) -> Iterator[Any]:
        return iter(self._weights.items())

    def probe(self, ids: list[int]) -> None:
        return None


def learn(layout: Layout, links: LearnerLinks) -> None:
    import torch.distributed as dist

    from actors.workers.learner import LearnerWorker

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with patch("actors.workers.learner.start_learner", SleepingLearner):
        LearnerWorker(layout, links).run()
