"""The training loop, as each of Ray Train's workers runs it."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import ray
import torch
import torch.distributed as dist

from actors.events import Event, Finished, LearnerLinks, Pinned, Status, Stepped
from actors.metrics import Activity
from actors.placement import threads_here
from actors.queue import Batch
from actors.waiting import get_within
from actors.weight_transfer import publish
from raypipe.engines.probe import PROBE_TEXT
from raypipe.errors import RunError
from raypipe.learning.advantages import assign_advantages
from raypipe.learning.learner import Learner
from raypipe.learning.schedule import learning_rate
from raypipe.models import load_model
from raypipe.rewards.boundary import pay_boundary
from raypipe.runs.batch_metrics import batch_metrics
from raypipe.runs.checkpoints import save_checkpoint
from raypipe.runs.directory import RunDirectory, to_parquet
from raypipe.runs.layout import Layout
from raypipe.text import Codec
from raypipe.tree import Group
from raypipe.tree_arrow import from_table

_POLL_S = 1.0


class LearnerWorker:
    """Every rank trains; the first also publishes, records and reports."""

    def __init__(self, layout: Layout, links: LearnerLinks) -> None:
        recipe = layout.recipe
        torch.set_num_threads(threads_here(layout.learner))
        torch.manual_seed(recipe.run.seed)  # A new adapter is random.
        self._recipe, self._links = recipe, links
        self._directory = RunDirectory(links.directory)
        self._is_first = dist.get_rank() == 0
        if self._is_first:
            self._directory.check_shared()
        self._activity = Activity(links.run, f"learner-{dist.get_rank()}")
        self._activity("loading the model")
        self._probe_ids = Codec(recipe.model.name).encode(PROBE_TEXT)[: recipe.env.max_context_tokens - 1]
        reference = load_model(recipe.model) if recipe.loss.kl and not recipe.model.lora else None
        model, temperature = load_model(recipe.model), recipe.generator.temperature
        self._learner = Learner(
            model, recipe.learner, recipe.loss, temperature, reference, recipe.model.device
        )

    def run(self) -> None:
        recipe, step = self._recipe, 0
        metrics = self._warm_start()
        self._publish(0)
        self._tell(Stepped(0, metrics))
        self._pin(0, recipe.eval.due(0))
        if recipe.warm_start and recipe.loss.kl:
            self._checkpoint(0)  # These weights are the reference, and are kept nowhere else.

        while self._step(step + 1):
            step += 1
            self._pin(step, recipe.eval.due(step))
            if step % recipe.run.checkpoint_every == 0:
                self._checkpoint(step)
        self._pin(step, [split for split in recipe.eval.splits if split not in recipe.eval.due(step)])
        if step % recipe.run.checkpoint_every:
            self._checkpoint(step)
        self._tell(Finished())

    def _warm_start(self) -> dict[str, float]:
        if self._recipe.warm_start is None:
            return {}
        self._activity("warming up")
        episodes = self._get("the demonstrations", self._links.queue.demonstrations.remote())
        self._tell(Status(f"Warm start on {len(episodes)} demonstrations"))
        losses = list(self._learner.warm_start(episodes, self._recipe.warm_start, self._recipe.run.seed))
        return {
            "warm_start/demonstrations": len(episodes),
            "warm_start/first_loss": losses[0],
            "warm_start/last_loss": losses[-1],
        }

    def _step(self, step: int) -> bool:
        """False if there is nothing more to train on."""
        started = time.monotonic()
        self._activity("waiting for groups", f"of step {step}")
        batch = self._next_batch(step)
        if not batch.groups:
            return False
        groups = self._groups([queued.table for queued in batch.groups])
        arrived = time.monotonic()
        self._activity("training", f"step {step}")
        if self._recipe.boundary:
            pay_boundary(groups, self._recipe.boundary, batch.is_plateau)
        for group in groups:
            group.step = step
            assign_advantages(group, self._recipe.advantage)
        lr = learning_rate(self._recipe.learner, step, self._recipe.run.steps)
        figures = self._learner.step(groups, lr) | {"lr": lr}
        learned = time.monotonic()
        self._publish(step)

        if self._is_first:
            flow = self._get("the queue", self._links.queue.advance.remote())
            self._directory.write_trees(step, groups)
            if figures["nonfinite"]:
                self._directory.write_bad_batch(step, groups)
            waits = [queued.seconds for queued in batch.groups]
            seconds = {stage: fmean(each[stage] for each in waits) for stage in waits[0]}
            seconds |= {
                "wait": arrived - started,
                "learn": learned - arrived,
                "step": time.monotonic() - started,
            }
            metrics = batch_metrics(groups, version=step - 1) | flow
            metrics |= {f"learner/{name}": value for name, value in figures.items()}
            metrics |= {"boundary/plateau": float(batch.is_plateau)} if self._recipe.boundary else {}
            metrics |= {f"time/{name}_s": value for name, value in seconds.items()}
            self._tell(Stepped(step, metrics))
        dist.barrier()  # Until the queue has advanced, it would hand out the same batch again.
        return True

    def _next_batch(self, step: int) -> Batch:
        seconds = self._recipe.run.timeout_s
        deadline = time.monotonic() + seconds
        while (batch := self._get("the queue", self._links.queue.batch.remote(_POLL_S))) is None:
            if time.monotonic() > deadline:
                failure, _ = self._get("the queue", self._links.queue.trouble.remote())
                hint = f"A group last failed because {failure}." if failure else "Raise run.timeout_s."
                raise RunError(f"Waited {seconds:g} s for the groups of step {step}. {hint}")
        return batch

    def _groups(self, tables: list[ray.ObjectRef]) -> list[Group]:
        return [group for table in self._get("queued groups", tables) for group in from_table(table)]

    def _publish(self, version: int) -> None:
        self._activity("publishing weights", version)
        probe, weights = self._learner.probe(self._probe_ids), self._learner.weights()
        if self._is_first:
            publish(self._links.store, version, weights, self._recipe.run.timeout_s, probe)
        else:
            deque(weights, maxlen=0)  # Gathering needs every rank.

    def _pin(self, step: int, splits: Sequence[str]) -> None:
        if self._is_first and splits:
            self._get("earlier evaluations to end", self._links.store.pin.remote(step))
            self._tell(Pinned(step, splits))

    def _checkpoint(self, step: int) -> None:
        self._activity("saving a checkpoint", f"of step {step}")
        tensors = self._learner.optimizer.state()
        if not self._is_first:
            deque(tensors, maxlen=0)
            return
        flow, ready = self._get("the queue", self._links.queue.snapshot.remote())
        files = {"ready.parquet": to_parquet(self._groups(ready))}
        save_checkpoint(self._directory.checkpoints, step, tensors, {"flow": flow}, files)

    def _tell(self, event: Event) -> None:
        if self._is_first:
            self._links.events.put(event)

    def _get(self, what: str, refs: Any) -> Any:
        return get_within(self._recipe.run.timeout_s, what, refs)
