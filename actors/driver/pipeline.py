"""The driver's part in training, from one start of the learner until it finishes or is lost."""

import asyncio
import secrets
from collections import ChainMap, defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from actors.driver.evaluator import Evaluator
from actors.driver.roles import Roles
from actors.runtime.failures import is_death
from actors.runtime.waiting import within
from actors.workers.events import Event, Finished, LearnerLinks, Pinned, Saved, Status, Stepped
from actors.workers.judge import Judge
from actors.workers.queue import Queue
from actors.workers.trainer import Trainer, trainer_options
from actors.workers.weights import WeightStore
from raypipe.flow.recovery import Attempt
from raypipe.flow.scaling import PoolScaler
from raypipe.flow.selection import SKIPS
from raypipe.launch.inputs import Inputs
from raypipe.launch.record import RunRecord
from raypipe.launch.resuming import Start
from raypipe.reporting.cuts import cut_warning, failure_warning
from raypipe.store.checkpoints import commit_checkpoint
from raypipe.store.claim import Claim
from raypipe.tree import Node
from raypipe.util.concurrency import first_of, together
from raypipe.util.errors import RunError

_MAX_REASONS_SHOWN = 10
_QUEUE_WAIT_S = 5


class Pipeline:
    """One attempt at training: it starts the actors, records the learner's events and sizes the pool."""

    def __init__(
        self, inputs: Inputs, start: Start, attempt: Attempt, roles: Roles, record: RunRecord, claim: Claim
    ) -> None:
        self._inputs, self._start, self._attempt = inputs, start, attempt
        self._roles, self._record, self._claim = roles, record, claim
        self._job, self._display = roles.job, roles.job.display
        self._recipe, self._pool = roles.layout.recipe, roles.pool
        role = roles.layout.generator
        self._scaler = PoolScaler(role.min_workers, role.max_workers, self._recipe.cluster.scale_s)
        self._evaluator = Evaluator(inputs, roles, record)
        self._dropped: list[dict[str, Any]] = []
        self._drop_reasons: set[str] = set()
        self._saved_parts: dict[int, list[dict[str, int]]] = defaultdict(list)
        self._has_learner_event = asyncio.Event()
        self._unwarned = [cut_warning, failure_warning]  # Each warns only once.

    async def run(self, barred: list[int]) -> None:
        """Train until the learner finishes or a role is lost. The `barred` tickets are never trained."""
        recipe, roles, job, layout = self._recipe, self._roles, self._job, self._roles.layout
        # The learner goes first, since it is the slowest to start.
        trainer = roles.start("learner", Trainer, max_concurrency=2, **trainer_options(layout))
        queue = self._queue = roles.start(
            "queue", Queue, job.name, self._inputs.train, recipe, self._start.checkpoint, barred
        )
        store = self._store = roles.start("weights", WeightStore)
        judges = [
            roles.start(f"judge-{n}", Judge, recipe, job.served, queue, restarts=True)
            for n in range(recipe.judges.workers)
        ]
        location, label = self._inputs.directory.folder.location, secrets.token_hex(4)
        links = LearnerLinks(job.name, location, queue, store, self._start, job.host, label)
        learner: Awaitable[None] = trainer.fit.options(name="run the learner").remote(layout, links)
        # A restarted host forgets placements, so an event from the learner also proves that it was placed.
        placing = first_of(job.until_placed(layout.learner, label), self._has_learner_event.wait())
        sampling = job.after_learner(placing, lambda: roles.run(store, queue, judges))
        work = [self._prepare(), self._handle_events(), learner]
        try:
            await first_of(
                together([*work, self._evaluator.run(store, queue)]),
                together([sampling, self._stop_when_asked()]),
            )
        except Exception as error:
            if is_death(error):
                with suppress(Exception):  # The queue itself may be the actor that crashed.
                    self._attempt.lost_batch = await asyncio.wait_for(queue.in_flight.remote(), _QUEUE_WAIT_S)
            raise

    async def _prepare(self) -> None:
        """Allow sampling once the services are up, and make the demonstrations for any warm start."""
        await self._job.until_served()
        self._pool.may_sample.set()
        config, inputs, generator = self._recipe.warm_start, self._inputs, None
        while config and not (self._start.checkpoint or self._start.fork):
            generator, *_ = await self._pool.ready(other_than=generator)
            call: Awaitable[list[list[Node]]] = generator.demonstrate.remote(
                inputs.scripts, [] if inputs.scripts else inputs.train
            )
            try:
                episodes = await self._roles.within("the demonstrations", call)
            except Exception as error:
                if not is_death(error):
                    raise
            else:
                return await self._roles.within("the queue", self._queue.keep_demonstrations.remote(episodes))

    async def _stop_when_asked(self) -> None:
        await self._job.is_leaving.wait()
        await together([self._queue.stop.remote(), self._store.stop_waiting.remote()])
        if self._attempt.has_unsaved_work():
            self._display.note(
                "Saving a checkpoint once this step is trained. A second signal leaves without."
            )

    async def _handle_events(self) -> None:
        await self._record_drops(is_first=True)
        has_handled_one = False
        while True:
            call: Awaitable[Event] = self._queue.next_event.remote(has_handled_one)
            # Twice the timeout, so that a waiting learner times out first and names what it waited for.
            event = await within(2 * self._recipe.run.timeout_s, "word from the learner", call)
            has_handled_one = True
            self._claim.check()
            self._has_learner_event.set()
            match event:
                case Status(text, is_frequent=True):
                    self._display.progress(text)
                case Status(text):
                    self._display.status(text)
                case Stepped(0, metrics):
                    self._record.add_step(0, metrics)
                    self._display.progress("")
                    self._display.status("Training")
                case Stepped(step, metrics, traces):
                    await self._record_drops()
                    self._record.add_traces(traces)
                    self._on_step(step, metrics)
                case Pinned() as pinned:
                    self._evaluator.pinned.put_nowait(pinned)
                case Saved(step, checksums):
                    await self._on_saved(step, checksums)
                case Finished():
                    await self._record_drops()
                    self._evaluator.pinned.put_nowait(None)
                    return

    async def _on_saved(self, step: int, checksums: dict[str, int]) -> None:
        """Record one rank's part of a checkpoint, and commit the checkpoint if that was the last."""
        self._saved_parts[step].append(checksums)
        if len(self._saved_parts[step]) == self._roles.layout.learner.min_workers:
            commit_checkpoint(
                self._inputs.directory.checkpoints, step, ChainMap(*self._saved_parts.pop(step))
            )
            self._attempt.saved_step = step
            await self._record_drops()
            self._record.prune_checkpoints()

    def _on_step(self, step: int, metrics: dict[str, float]) -> None:
        """Record a trained step, act on any sign of collapse, and resize the pool."""
        ready, starting = len(self._pool.state.ready), len(self._pool.state.starting)
        metrics = metrics | {"time/evaluating_s": self._evaluator.take_seconds(), "flow/generators": ready}
        metrics["time/blocked_s"] /= max(ready, 1)
        self._attempt.step = self._evaluator.newest_step = step
        self._pool.state.made_progress()
        self._job.metrics.step(step, metrics)
        self._display.step(step, metrics)
        for check in list(self._unwarned):
            if found := check(metrics):
                self._unwarned.remove(check)
                self._display.note(f"Warning at step {step}. {found}")
        for warning in self._record.add_step(step, metrics):
            self._display.note(f"Warning at step {step}. {warning}")
            if self._recipe.run.stop_on_collapse:
                self._job.failure = RunError(f"Stopped by run.stop_on_collapse at step {step}. {warning}")
                self._job.is_leaving.set()
        if step == self._attempt.first_step + 1:
            return  # Waits due to start-up say nothing about the size of the pool.
        seconds = metrics["time/step_s"], metrics["time/wait_s"], metrics["time/held_back_s"]
        size = self._scaler.size_after(*seconds, ready=ready, starting=starting)
        if size != ready + starting:
            self._display.note(f"Generators: {ready + starting} -> {size}")
            self._pool.resize(size)

    async def _record_drops(self, is_first: bool = False) -> None:
        """Record the newly dropped problems, and show each new reason.

        The first call shows none, since its drops were restored from a checkpoint.
        """
        new: list[dict[str, Any]] = await self._roles.within(
            "the queue", self._queue.dropped.remote(len(self._dropped))
        )
        for each in new:
            if each["reason"] in SKIPS or each["reason"] in self._drop_reasons:
                continue
            self._drop_reasons.add(each["reason"])
            if not is_first and len(self._drop_reasons) <= _MAX_REASONS_SHOWN:
                name = f"{each['problem_id']} of {each['dataset']}"
                self._display.note(f"Dropped problem {name}: {each['reason']}. dropped.jsonl lists them all.")
        self._dropped += new
        if new or is_first:
            self._record.set_dropped(self._dropped)
