"""A generator: one engine, growing many groups at once."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from actors.queue import Work
from actors.tools import search_through
from actors.waiting import within
from actors.weight_transfer import fetch
from raypipe.agent import Agent, together
from raypipe.config.recipe import Recipe
from raypipe.data.problem import Problem
from raypipe.engines.torch_engine import TorchEngine
from raypipe.envs.demonstrations import Script, derive, play_all
from raypipe.envs.search import SearchEnv
from raypipe.errors import Outage, UnfitProblem
from raypipe.evaluation.predictions import Prediction, predict
from raypipe.method import make_expansion
from raypipe.models import load_model
from raypipe.seeds import derive_seed
from raypipe.text import Codec
from raypipe.tree import Group, Node
from raypipe.tree_arrow import to_table

_POLL_S = 0.5
_NO_WEIGHTS = -1


class Generator:
    def __init__(
        self,
        recipe: Recipe,
        threads: int,
        queue: Any,
        store: Any,
        tools: Sequence[Any],
        judges: Sequence[Any],
    ) -> None:
        torch.set_num_threads(threads)
        self._seed, self._timeout_s = recipe.run.seed, recipe.run.timeout_s
        self._config, self._lease_s = recipe.generator, recipe.flow.lease_s
        self._queue, self._store, self._judges = queue, store, itertools.cycle(judges)
        codec = Codec(recipe.model.name)
        self._engine = TorchEngine(load_model(recipe.model), codec, recipe.generator, _NO_WEIGHTS)
        self._env = SearchEnv(recipe.env, codec, search_through(tools, self._timeout_s))
        self._expansion = make_expansion(recipe.expansion)
        self._growing: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()  # Held to take work or change weights, and through a whole evaluation.

    async def demonstrate(
        self, scripts: list[Script], problems: list[Problem], count: int
    ) -> list[list[Node]]:
        return await (
            play_all(self._env, scripts) if scripts else derive(self._env, problems, count, self._seed)
        )

    async def run(self) -> None:
        """Works until it is killed, and raises if anything but an outage goes wrong."""
        await together([self._follow_weights(), self._take_work()])

    async def evaluate(self, version: int, problems: list[Problem]) -> list[Prediction]:
        async with self._turn:
            # Training groups finish first: the pinned version may be older than their leases allow.
            await asyncio.gather(*self._growing)
            await self._load(version)
            agent, places = (
                Agent(self._engine, self._env, temperature=0),
                asyncio.Semaphore(self._config.max_groups),
            )

            async def ask(problem: Problem) -> Prediction:
                async with places:
                    return await predict(agent, problem)

            return await together(map(ask, problems))

    async def _follow_weights(self) -> None:
        while True:
            if (
                await self._ask(
                    "the weight store", self._store.newer_than.remote(self._engine.version, _POLL_S)
                )
                is not None
            ):
                async with self._turn:
                    await self._load()

    async def _load(self, pinned: int | None = None) -> None:
        version, buckets = await self._ask("the weight store", self._store.buckets.remote(pinned))
        if version != self._engine.version:
            await self._engine.update_weights(version, fetch(buckets, self._timeout_s))

    async def _take_work(self) -> None:
        while True:
            for task in [task for task in self._growing if task.done()]:
                self._growing.remove(task)
                task.result()
            room = self._config.max_groups - len(self._growing)
            if self._engine.version == _NO_WEIGHTS:
                await asyncio.sleep(_POLL_S)
            elif room == 0:
                await asyncio.wait(self._growing, return_when=asyncio.FIRST_COMPLETED)
            else:
                async with self._turn:
                    await self._start(await self._ask("the queue", self._queue.lease.remote(room, _POLL_S)))

    async def _start(self, leased: list[Work]) -> None:
        if any(work.lease.min_version > self._engine.version for work in leased):
            await self._load()
        self._growing.update(asyncio.create_task(self._grow(work)) for work in leased)

    async def _grow(self, work: Work) -> None:
        problem, lease = work.problem, work.lease
        agent = Agent(self._engine, self._env, self._config.temperature)
        try:
            growth = self._expansion.grow(agent, problem, derive_seed(self._seed, "group", lease.ticket))
            trees = await asyncio.wait_for(growth, self._lease_s)
            table = to_table([Group(lease.ticket, problem.dataset, problem.id, work.epoch, trees)])
            await self._ask("a judge", next(self._judges).judge.remote(work, table, dict(agent.seconds)))
        except TimeoutError:
            print(f"Gave up on problem {problem.id} of {problem.dataset}: its lease has expired.")
        except (Outage, UnfitProblem) as error:
            reason = str(getattr(error, "cause", error))  # Without the traceback that Ray adds.
            await self._ask("the queue", self._queue.fail.remote(lease, reason, isinstance(error, Outage)))

    async def _ask(self, who: str, call: Any) -> Any:
        return await within(self._timeout_s, who, call)
