"""Trains a recorded step again, in this process, to find out what went wrong in it."""

from dataclasses import replace
from typing import Any

import torch.distributed as dist

from raypipe.launch.layout import lay_out, this_machine
from raypipe.launch.restoring import start_learner
from raypipe.launch.resuming import Start, has_own_reference
from raypipe.learning.schedule import learning_rate
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError, RunError


def replay_step(run: StoredRun, step: int) -> dict[str, Any]:
    """Train a step again, and return the gradient norm of the whole batch and of each group alone.

    The learner starts from the last checkpoint before the step, and trains on the recorded batches in
    between. Nothing is written.
    """
    if not 1 <= step <= run.summary["steps"] + 1:
        raise InputError(f"{run.shown} has trained {run.summary['steps']} steps, so it has no step {step}.")
    groups = run.groups(step)
    recipe = lay_out(run.recipe, this_machine(), can_grow=True).recipe
    before = [each for each in run.checkpoints() if each.step < step]
    start = Start(before[-1]) if before else Start()
    if not before and (recipe.warm_start or recipe.run.fork):
        raise InputError(
            f"{run.shown} no longer has a checkpoint from before step {step}. See run.keep_checkpoints."
        )
    if has_own_reference(recipe):
        if before[0].step:
            raise InputError(
                f"{run.shown} no longer has step 0's checkpoint, the reference model of loss.kl."
            )
        start = replace(start, reference=before[0])
    if not dist.is_initialized():
        dist.init_process_group(
            "nccl" if recipe.model.device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    learner, recorded = start_learner(recipe, start), run.metrics()

    def rate(at: int) -> float:
        """Return the learning rate that a step used. Prefer the recorded one: run.steps may have changed."""
        return recorded.get(at, {}).get("learner/lr") or learning_rate(recipe.learner, at, recipe.run.steps)

    for earlier in range(before[-1].step + 1 if before else 1, step):
        learner.step(run.groups(earlier), rate(earlier))
    state = [(name, value.to("cpu", copy=True)) for name, value in learner.optimizer.state()]
    per_group = []
    for group in groups:
        try:
            per_group.append(learner.step([group], lr=0.0))
        except Exception as error:
            name = f"problem {group.problem_id} of {group.dataset}"
            raise RunError(f"The learner raises on {name}: {type(error).__name__}: {error}") from error
    learner.optimizer.load_state(state)
    rows = [
        {"group": group.id, "dataset": group.dataset, "problem_id": group.problem_id}
        | {name: metrics[name] for name in ("nonfinite", "grad_norm")}
        for group, metrics in zip(groups, per_group, strict=True)
    ]
    rows.sort(key=lambda row: (row["nonfinite"], row["grad_norm"]), reverse=True)
    whole = learner.step(groups, rate(step))
    return {"step": step, "nonfinite": whole["nonfinite"], "grad_norm": whole["grad_norm"], "groups": rows}
