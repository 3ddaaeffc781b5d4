"""Runs the learner's workers under Ray Train."""

import tempfile
from datetime import timedelta
from typing import Any

from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from actors.events import LearnerLinks
from actors.resources import Resources
from raypipe.config.recipe import Recipe


def fit(name: str, recipe: Recipe, links: LearnerLinks, resources: Resources, is_local: bool) -> None:
    """Blocks until the workers end. They belong to the calling process, and die with it."""
    workers = recipe.learner.workers
    # Checkpoints are ours, in the run directory; Ray Train only keeps notes here.
    with tempfile.TemporaryDirectory() as scratch:
        notes = {"name": name, "storage_path": scratch, "worker_runtime_env": resources.runtime_env}
        settings: dict[str, Any] = {
            "run_config": RunConfig(**notes),  # type: ignore[arg-type]
            "scaling_config": ScalingConfig(
                num_workers=workers,
                use_gpu=resources.gpus > 0,
                resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus},
            ),
        }
        # Ray Train's own rendezvous listens on every address, so on one machine the ranks meet in a file.
        # Several GPUs need the rest of its set-up.
        meeting = f"file://{scratch}/meeting" if is_local and (workers == 1 or not resources.gpus) else None

        # A closure, since Ray Train shows its config on the dashboard, and a recipe may hold a password.
        def work() -> None:
            _work(recipe, links, resources, meeting)

        if meeting:
            DataParallelTrainer(work, **settings).fit()
        else:
            from ray.train.torch import TorchConfig, TorchTrainer

            TorchTrainer(
                work, torch_config=TorchConfig(timeout_s=int(2 * recipe.run.timeout_s)), **settings
            ).fit()


def _work(recipe: Recipe, links: LearnerLinks, resources: Resources, meeting: str | None) -> None:
    # Imported here, so that only the workers hold torch in memory.
    import torch.distributed as dist

    from actors.learner import LearnerWorker

    if meeting:
        dist.init_process_group(
            "nccl" if resources.gpus else "gloo",
            meeting,
            timedelta(seconds=2 * recipe.run.timeout_s),
            world_size=recipe.learner.workers,
            rank=get_context().get_world_rank(),
        )
    LearnerWorker(recipe, links, resources.threads).run()
