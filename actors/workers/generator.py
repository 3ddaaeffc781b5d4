"""A generator: one engine, growing many groups at once."""

import asyncio
import itertools
import time
import traceback
from collections import deque
from collections.abc import Awaitable
from functools import cached_property, partial
from typing import Any, TypeVar

from ray.actor import ActorHandle

from actors.runtime.failures import is_death
from actors.runtime.handles import node_file
from actors.runtime.health import ask
from actors.runtime.metrics import Activity
from actors.runtime.placement import share_of_cores, threads_here
from actors.runtime.waiting import within
from actors.workers.events import GeneratorLinks
from actors.workers.follower import WeightFollower
from actors.workers.queue import Queue, Work
from actors.workers.tools import call_through
from raypipe.agent import Agent, AgentLog
from raypipe.evaluation.predictions import Prediction
from raypipe.flow.admission import Lease
from raypipe.flow.timing import Timing
from raypipe.launch.layout import Layout
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import close_env
from raypipe.protocols.reward import EarlyScores
from raypipe.services.base import tools_of
from raypipe.tasks.families import make_task
from raypipe.tree import Group, Node
from raypipe.tree_arrow import to_stream
from raypipe.util.concurrency import first_of, together
from raypipe.util.errors import (
    Crashed,
    EngineFailure,
    InputError,
    Lost,
    Outage,
    RunError,
    UnfitProblem,
    Unscored,
)
from raypipe.util.secrets import redact
from raypipe.util.seeds import derive_seed
from raypipe.util.streams import redact_streams

T = TypeVar("T")

_POLL_S = 20.0
_ABANDONED = 0  # A deadline that is long past.


class Generator:
    """An actor that leases problems from the queue, samples their groups and sends them to a judge.

    It also answers the questions of evaluations.
    """

    def __init__(self, name: str, layout: Layout, links: GeneratorLinks) -> None:
        """Only store the settings, so that the driver can tell an unplaced generator from a loading one."""
        redact_streams()
        recipe = layout.recipe
        self._name, self._layout, self._links, self._task = name, layout, links, make_task(recipe)
        self._seed, self._timeout_s = recipe.run.seed, recipe.run.timeout_s
        self._config, self._lease_s = recipe.generator, recipe.flow.lease_s
        self._judges = itertools.cycle(links.judges)
        self._activity = Activity(links.run, name)
        self._poll_s = min(_POLL_S, self._timeout_s / 2)
        self._has_worked = self._is_retiring = False
        self._has_failed = asyncio.Event()
        self._failure: BaseException | None = None
        self._growing: dict[asyncio.Future[None], Lease] = {}
        self._abandonable: dict[asyncio.Timeout, AgentLog] = {}  # by each group's deadline
        self._following: asyncio.Future[None] | None = None
        self._question_slots = asyncio.Semaphore(recipe.eval.concurrency or self._config.max_groups)

    @property
    def _queue(self) -> ActorHandle[Queue]:
        assert self._links.queue is not None
        return self._links.queue

    @cached_property
    def _weights(self) -> WeightFollower:
        return WeightFollower(
            self._name, self._engine, self._timeout_s, self._drain, self._evict, self._abandon_stale_groups
        )

    async def start(self) -> None:
        """Start the engine and build the environment."""
        self._activity("starting its engine")
        # Imported here, so that the driver, which imports this class, does not wait for them.
        import torch

        from raypipe.engines.choice import start_engine

        torch.set_num_threads(threads_here(self._layout.generator))
        recipe = self._layout.recipe
        tokenizer = Tokenizer.of(recipe.model)
        self._engine = start_engine(
            recipe.model,
            tokenizer,
            self._config,
            recipe.env.max_context_tokens,
            self._links.store is None,
            recipe.run.deterministic,
            share_of_cores(self._layout, self._links.run, self._name),
            node_file(self._links.store),
        )
        tools = {
            section: call_through(self._links.tools[section], service, self._timeout_s)
            for section, service in tools_of(self._task.services()).items()
        }
        self._env = self._task.make_env(tokenizer, tools)
        evaluates = self._links.queue is None or recipe.eval.splits
        self._reward = self._task.evaluation_reward(self._links.scorers) if evaluates else None
        self._activity("waiting for weights")

    async def retire(self) -> None:
        """Finish the running groups and questions, take no new work, and close."""
        self._is_retiring = True
        self._activity("finishing its groups")
        await self._unless_failed(together([self._drain(), self._weights.until_released()]))
        await self._within("the queue", self._queue.release.remote(self._name, False))
        await self.close()

    async def close(self) -> None:
        self._activity("closed")
        self._cancel_tasks()
        self._engine.close()
        await close_env(self._env)

    async def demonstrate(self, scripts: list[Any], problems: list[Problem]) -> list[list[Node]]:
        """Return the warm start's episodes, made from the scripts or derived from the problems."""
        return await self._task.demonstrations(self._env, scripts, problems)

    async def run(self) -> None:
        """Sample groups until killed, and raise if anything but an outage goes wrong."""
        self._expansion = self._task.make_expansion()
        self._follow_weights()
        try:
            await self._unless_failed(together([self._take_work(), self._has_failed.wait()]))
        finally:
            self._cancel_tasks()

    async def evaluate(
        self, version: int, problems: list[Problem], is_alone: bool = False
    ) -> list[Prediction]:
        """Return a prediction for each problem from the weights of `version`.

        Training groups go on beside the questions, unless they are to run alone.
        """
        agent = Agent(self._engine, self._env, self._task.eval_temperature)

        async def ask(problem: Problem) -> Prediction:
            async with self._question_slots:
                return await self._task.evaluate(agent, problem, self._reward)

        async def ask_all() -> list[Prediction]:
            held = version if self._links.store is not None else self._engine.version
            async with self._weights.holding(held, is_alone):
                self._activity("evaluating", f"weights {version}")
                return await together(map(ask, problems))

        self._follow_weights()
        predictions = await self._unless_failed(ask_all())
        self._update_activity()
        return predictions

    async def engine_warnings(self) -> list[str]:
        """Return the warnings of an engine that has any, as one behind an endpoint may."""
        return list(getattr(self._engine, "warnings", list)())

    async def _unless_failed(self, work: Awaitable[T]) -> T:
        """Await `work`, but raise the first failure of any of this generator's work. It is then of no use."""
        task = self._watched(work)
        try:
            await first_of(asyncio.wait([task]), self._has_failed.wait())
        finally:
            task.cancel()
        if not self._failure:
            return task.result()
        # If the engine never worked, a new generator would fail the same way.
        if isinstance(self._failure, EngineFailure) and self._has_worked:
            raise Lost(f"The engine of {self._name} failed ({self._failure})") from self._failure
        raise self._failure

    def _watched(self, work: Awaitable[T]) -> asyncio.Future[T]:
        """Start `work`, and record its error, if it raises one, as this generator's failure."""

        def on_done(task: asyncio.Future[T]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._failure = self._failure or error
                self._has_failed.set()

        task = asyncio.ensure_future(work)
        task.add_done_callback(on_done)
        return task

    def _cancel_tasks(self) -> None:
        for task in filter(None, [*self._growing, self._following]):
            task.cancel()

    def _follow_weights(self) -> None:
        if self._links.store is not None and self._following is None:
            self._following = self._watched(self._weights.follow(self._links.store))

    async def _drain(self) -> None:
        if self._growing:
            await asyncio.wait(self._growing)

    async def _evict(self) -> None:
        """End the running groups and give their leases back, so that a crash cannot be theirs."""
        leases = list(self._growing.values())
        for task in self._growing:
            task.cancel()
        await self._drain()
        if leases:
            await self._within("the queue", self._queue.give_back.remote(leases))

    async def _take_work(self) -> None:
        await self._weights.allows(0)
        self._weights.take_blocked_seconds()  # Waiting for the first weights is part of starting.
        while not self._is_retiring:
            while not (slots := self._config.max_groups - len(self._growing)):
                await asyncio.wait(self._growing, return_when=asyncio.FIRST_COMPLETED)
            blocked_s = self._weights.take_blocked_seconds()
            call: Awaitable[list[Work]] = self._queue.lease.remote(self._name, slots, self._poll_s, blocked_s)
            await self._start(await self._within("the queue", call))

    async def _start(self, leased: list[Work]) -> None:
        """Start each group once the engine has its weights. If those come too late, give the rest back."""
        waiting = deque(sorted(leased, key=lambda work: work.lease.min_version))
        leased_at = time.monotonic()
        while waiting:
            version = waiting[0].lease.min_version
            patience_s = leased_at + self._lease_s / 4 - time.monotonic()
            if not await self._weights.allows(version, patience_s) or self._is_retiring:
                await self._within(
                    "the queue", self._queue.give_back.remote([work.lease for work in waiting])
                )
                await self._weights.allows(version)
                return
            work, left_s = waiting.popleft(), leased_at + self._lease_s - time.monotonic()
            self._growing[task := self._watched(self._grow(work, left_s))] = work.lease
            task.add_done_callback(self._on_group_done)
            self._update_activity()

    def _on_group_done(self, task: asyncio.Future[None]) -> None:
        del self._growing[task]
        self._update_activity()

    def _update_activity(self) -> None:
        if not (self._failure or self._is_retiring or self._weights.is_held):
            # The log would get these two for every few groups, so it gets only the first.
            doing = "sampling" if self._growing else "waiting for work"
            self._activity(doing, is_logged=not self._has_worked)

    def _abandon_stale_groups(self) -> None:
        """End the deadline of each group that the engine's new weights show to be too old to be trained."""
        newest = self._engine.version
        for deadline, log in self._abandonable.items():
            is_stale = min(log.versions, default=newest) < newest - self._layout.recipe.flow.max_staleness
            # One that has stopped sampling may hang, and the learner would wait for it to hang again.
            if is_stale and newest - 1 in log.versions and not deadline.expired():
                deadline.reschedule(_ABANDONED)

    async def _grow(self, work: Work, seconds: float) -> None:
        problem, lease, log, judge = work.problem, work.lease, AgentLog(), next(self._judges)
        early = EarlyScores(partial(ask, "judge", judge, "score", problem, seconds=self._timeout_s))
        agent = Agent(self._engine, self._env, self._config.temperature, log, early.reward_of)
        expansion = self._task.make_pilot(lease.pilot) if lease.pilot else self._expansion
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                seed = derive_seed(self._seed, "group", lease.ticket, lease.redraws)
                self._abandonable |= {deadline: log} if lease.may_abandon else {}
                try:
                    async with agent.on(problem, seed) as agent:
                        trees = await expansion.grow(agent, problem, seed)
                finally:
                    self._abandonable.pop(deadline, None)
                self._has_worked = True
                group = Group(lease.ticket, problem.dataset, problem.id, work.epoch, trees)
                early.store(group)
                arguments = work, to_stream(group), Timing.of(group), self._budget(log)
                await ask("judge", judge, "judge", *arguments, seconds=self._timeout_s)
        except (InputError, RunError, EngineFailure):
            raise
        except Exception as error:
            await self._within("the queue", self._queue.spend.remote(self._budget(log)))
            if deadline.when() == _ABANDONED:
                cost = self._task.cost(log.nodes) | {"generated_tokens": log.versions.total()}
                await self._within("the queue", self._queue.give_back.remote([lease], cost))
            elif deadline.expired():
                print(f"Gave up on problem {problem.id} of {problem.dataset}: its lease has expired.")
            elif is_death(error):
                raise
            else:
                await self._within("the queue", self._report_failure(work, error))

    def _budget(self, log: AgentLog) -> dict[str, int]:
        """Return all that one attempt at a group has cost, whether or not it is in the group's trees."""
        return {"distinct_tokens": log.distinct_tokens(), "calls_made": self._task.calls_made(log.nodes)}

    def _report_failure(self, work: Work, error: Exception) -> Any:
        cause = getattr(error, "cause", error)  # Without the traceback that Ray adds.
        if isinstance(cause, Crashed):
            return self._queue.crash.remote(work.lease, cause.role)
        reason = redact(str(cause))  # It goes into checkpoints, and only this node may know the secret.
        if not isinstance(cause, Outage | UnfitProblem):
            print("".join(traceback.format_exception(error)))
            reason = f"it raised {type(cause).__name__}: {reason:.200} (run.log has the traceback)"
        retry, is_unscored = not isinstance(cause, UnfitProblem), isinstance(cause, Unscored)
        return self._queue.fail.remote(work.lease, reason, retry, is_unscored)

    async def _within(self, what: str, call: Any) -> Any:
        return await within(self._timeout_s, what, call)
