"""The training loop, as each of Ray Train's workers runs it."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from statistics import fmean
from typing import Any

import ray
import torch
import torch.distributed as dist

from actors.runtime.metrics import Activity
from actors.runtime.placement import release_freed_memory, share_of_cores, threads_here
from actors.runtime.waiting import get_within
from actors.workers.batch_reader import BatchReader
from actors.workers.events import Event, Finished, LearnerLinks, Pinned, Status, Stepped
from actors.workers.publisher import Publisher
from actors.workers.queue import Batch
from raypipe.engines.probe import probe_ids
from raypipe.flow.timing import Timing
from raypipe.launch.layout import Layout
from raypipe.launch.restoring import start_learner
from raypipe.learning.sampler_gap import check_first_gap
from raypipe.learning.schedule import learning_rate
from raypipe.models.tokenizer import Tokenizer
from raypipe.reporting.batch_metrics import batch_metrics
from raypipe.reporting.traces import sample_traces
from raypipe.store.checkpoints import Checkpoint, committed_steps
from raypipe.store.directory import RunDirectory
from raypipe.tasks.answers.boundary import pay_boundary
from raypipe.tasks.families import make_task
from raypipe.tasks.user_code.advantage import advantage_rule
from raypipe.tree import Group
from raypipe.util.errors import RunError

_POLL_S = 1.0
_COMMIT_WAIT_S = 600


class LearnerWorker:
    """One rank of the learner. Every rank trains and publishes, and rank 0 also records and reports."""

    def __init__(self, layout: Layout, links: LearnerLinks) -> None:
        recipe = layout.recipe
        torch.set_num_threads(threads_here(layout.learner))
        self._recipe, self._links, self._task = recipe, links, make_task(recipe)
        self._directory = RunDirectory(links.directory)
        self._is_rank_zero = dist.get_rank() == 0
        self._directory.check_shared()
        self._activity = Activity(links.run, f"learner-{dist.get_rank()}")
        self._activity("loading the model")
        self._tokenizer = Tokenizer.of(recipe.model)
        cores = share_of_cores(layout, links.run, f"learner-{dist.get_rank()}")
        self._computing = cores.held if cores else nullcontext
        self._learner = start_learner(recipe, links.start, cores)
        probe = probe_ids(self._tokenizer, recipe.env.max_context_tokens)
        # A GPU's weights are first copied to pinned memory, which is quicker than the object store.
        owns_weights = layout.has_lone_learner and recipe.model.device == "cpu" and ray.is_initialized()
        self._publisher = Publisher(self._learner, probe, links, recipe.run.timeout_s, owns_weights)
        self._reader = BatchReader(links.queue, recipe.run.timeout_s)
        self._assign_advantages = advantage_rule(recipe)
        self._saved_step: int | None = None
        if self._is_rank_zero:
            print(f"The learner {self._learner.shortcuts.describe()}.", flush=True)

    def run(self) -> None:
        """Train on the queue's batches until there are no more, with checkpoints and evaluations."""
        with ThreadPoolExecutor(1) as thread, closing(self._reader):
            thread.submit(self._reader.read_ahead)  # If it fails, `take` meets the same error.
            try:
                self._train()
            except Exception:
                with suppress(Exception):
                    self._keep_finished_work()
                raise

    def _keep_finished_work(self) -> None:
        """After a failure, wait until the earlier steps are recorded and their checkpoint is committed."""
        try:
            self._publisher.wait()
        finally:
            self._get("the driver to record the steps", self._links.queue.until_heard.remote())
        # Once one rank raises, Ray Train kills the others, which may still be writing their shares.
        deadline, checkpoints = time.monotonic() + _COMMIT_WAIT_S, self._directory.checkpoints
        while self._saved_step not in (None, *committed_steps(checkpoints)) and time.monotonic() < deadline:
            self._get("the queue", self._links.queue.until_heard.remote())  # It raises if the job has ended.
            time.sleep(_POLL_S)

    def _train(self) -> None:
        recipe, publisher = self._recipe, self._publisher
        step = self._resume(checkpoint) if (checkpoint := self._links.start.checkpoint) else self._begin()
        self._step_ended = time.monotonic()
        while (batch := self._step(step + 1)).groups:
            step += 1
            self._evaluate(step, recipe.eval.due(step))
            if step % recipe.run.checkpoint_every == 0:
                self._checkpoint(step)
            dist.barrier()  # Until rank 0 has advanced the queue, it would hand out the same batch again.
        release_freed_memory()  # The last evaluation may need it.
        others = [split for split in recipe.eval.splits if split not in recipe.eval.due(step)]
        if others and not batch.is_stopped:
            publisher.pin(step)
            self._evaluate(step, others)
        if self._saved_step != step:
            self._checkpoint(step)
        publisher.wait()
        dist.barrier()  # Every rank has now reported its part of the last checkpoint.
        if not batch.is_stopped:
            self._send_event(Finished())

    def _begin(self) -> int:
        metrics = {} if self._links.start.fork else self._warm_start()
        self._publish(0)
        spent = ("generated_tokens", "tool_calls", "distinct_tokens", "calls_made")
        self._publisher.report(lambda: Stepped(0, metrics | {f"spent/{name}": 0 for name in spent}))
        self._evaluate(0, self._recipe.eval.due(0))
        if self._recipe.warm_start or self._links.start.fork:
            self._checkpoint(0)
        return 0

    def _resume(self, checkpoint: Checkpoint) -> int:
        step = self._saved_step = checkpoint.step
        self._publisher.republish(checkpoint, self._recipe.eval.due)
        self._publish(step)
        self._evaluate(step, self._recipe.eval.due(step))
        return step

    def _warm_start(self) -> dict[str, float]:
        if self._recipe.warm_start is None:
            return {}
        self._activity("warming up")
        episodes = self._get("the demonstrations", self._links.queue.demonstrations.remote())
        self._send_event(Status(f"Warm start on {len(episodes)} demonstrations"))
        config, losses = self._recipe.warm_start, []
        updates = config.epochs * math.ceil(len(episodes) / config.batch_size)
        with self._computing():
            for loss in self._learner.warm_start(episodes, config, self._recipe.run.seed):
                losses.append(loss)
                self._send_event(Status(f"update {len(losses)}/{updates}  loss {loss:.3f}", is_frequent=True))
        return {
            "warm_start/demonstrations": len(episodes),
            "warm_start/first_loss": losses[0],
            "warm_start/last_loss": losses[-1],
        }

    def _step(self, step: int) -> Batch:
        """Train one step and return its batch, which is empty if the work is over."""
        started = time.monotonic()
        self._activity("waiting for groups", f"of step {step}")
        batch = self._next_batch(step)
        if not batch.groups:
            return batch
        arrived = time.monotonic()
        groups, timings = map(list, zip(*self._reader.take(batch.groups), strict=True))
        read = time.monotonic()
        self._activity("training", f"step {step}")
        if self._recipe.boundary:
            pay_boundary(groups, self._recipe.boundary, batch.is_plateau, self._recipe.matching)
        for group in groups:
            group.step = step
        lr = learning_rate(self._recipe.learner, step, self._recipe.run.steps)
        try:
            for group in groups:
                self._assign_advantages(group)
            with self._computing():
                result = self._learner.step(groups, lr) | {"lr": lr}
        except Exception:
            self._directory.write_bad_batch(step, groups)
            raise
        if step == 1:
            check_first_gap(result["sampler_gap"], self._recipe)
        learned = time.monotonic()
        flow = self._get("the queue", self._links.queue.advance.remote()) if self._is_rank_zero else {}
        self._publish(step)
        began, self._step_ended = self._step_ended, time.monotonic()
        seconds = {"wait": arrived - started, "learn": learned - read, "step": self._step_ended - began}
        metrics = flow | {f"learner/{name}": value for name, value in result.items()}
        metrics |= {f"time/{name}_s": value for name, value in seconds.items()}
        if self._recipe.boundary:
            metrics["boundary/plateau"] = float(batch.is_plateau)
        self._publisher.report(lambda: self._record(step, groups, timings, metrics))
        return batch

    def _record(
        self, step: int, groups: list[Group], timings: list[Timing], metrics: dict[str, float]
    ) -> Event:
        """Store a step's trees, and return its event."""
        self._directory.write_trees(step, groups)
        if metrics["learner/nonfinite"]:
            self._directory.write_bad_batch(step, groups)
        for stage in ("generation", "tools", "judging"):
            metrics[f"time/{stage}_s"] = fmean(getattr(each, stage) for each in timings)
        traces = sample_traces(groups, timings, self._tokenizer, self._task, self._recipe.tracking.traces)
        return Stepped(step, batch_metrics(groups, step - 1, self._task) | metrics, traces)

    def _next_batch(self, step: int) -> Batch:
        seconds = self._recipe.run.timeout_s
        deadline = time.monotonic() + seconds
        while (batch := self._get("the queue", self._links.queue.batch.remote(_POLL_S))) is None:
            self._publisher.check()
            if time.monotonic() > deadline:
                failure = self._get("the queue", self._links.queue.last_failure.remote())
                hint = f"A group last failed because {failure}." if failure else "Raise run.timeout_s."
                raise RunError(f"Waited {seconds:g} s for the groups of step {step}. {hint}")
        return batch

    def _publish(self, version: int) -> None:
        self._activity("publishing weights", version)
        self._publisher.publish(version, is_pinned=bool(self._recipe.eval.due(version)))

    def _evaluate(self, step: int, splits: Sequence[str]) -> None:
        """Have the driver evaluate the pinned weights of `step` on these splits."""
        if splits:
            self._publisher.report(lambda: Pinned(step, splits))

    def _checkpoint(self, step: int) -> None:
        self._activity("saving a checkpoint", f"of step {step}")
        self._publisher.checkpoint(step, is_last=step == self._recipe.run.steps)
        self._saved_step = step

    def _send_event(self, event: Event) -> None:
        if self._is_rank_zero:
            self._get("the queue", self._links.queue.tell.remote(event))

    def _get(self, what: str, refs: Any) -> Any:
        return get_within(self._recipe.run.timeout_s, what, refs)
