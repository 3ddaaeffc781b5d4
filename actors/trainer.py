"""Runs the learner's workers under Ray Train."""

import os
import tempfile
from datetime import timedelta
from typing import Any

from ray.train import RunConfig, ScalingConfig, get_context
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from actors.events import LearnerLinks, Placed
from actors.placement import keep_freed_memory
from raypipe.runs.layout import Layout


def fit(layout: Layout, links: LearnerLinks) -> None:
    """Blocks until the workers end. They belong to the calling process, and die with it."""
    recipe, role = layout.recipe, layout.learner
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # Paths may start from the job's working directory.
    # Checkpoints are ours, in the run directory; Ray Train only keeps notes here.
    with tempfile.TemporaryDirectory() as scratch:
        notes = {"name": links.run, "storage_path": scratch, "worker_runtime_env": keep_freed_memory(layout)}
        settings: dict[str, Any] = {
            "run_config": RunConfig(**notes),  # type: ignore[arg-type]
            "scaling_config": ScalingConfig(
                num_workers=role.fewest, use_gpu=role.gpus > 0, resources_per_worker=role.needs
            ),
        }
        # Ray Train's own rendezvous listens on every address, so on one machine the ranks meet in a file.
        # Several GPUs need the rest of its set-up.
        meeting = (
            f"file://{scratch}/meeting" if layout.is_local and (role.fewest == 1 or not role.gpus) else None
        )

        # A closure, since Ray Train shows its config on the dashboard, and a recipe may hold a password.
        def work() -> None:
            _work(layout, links, meeting)

        if meeting:
            DataParallelTrainer(work, **settings).fit()
        else:
            from ray.train.torch import TorchConfig, TorchTrainer

            TorchTrainer(
                work, torch_config=TorchConfig(timeout_s=int(2 * recipe.run.timeout_s)), **settings
            ).fit()


def _work(layout: Layout, links: LearnerLinks, meeting: str | None) -> None:
    links.events.put(Placed(layout.learner.name))
    # Imported here, so that only the workers hold torch in memory.
    import torch.distributed as dist

    from actors.learner import LearnerWorker

    if meeting:
        dist.init_process_group(
            "nccl" if layout.learner.gpus else "gloo",
            meeting,
            timedelta(seconds=2 * layout.recipe.run.timeout_s),
            world_size=layout.learner.fewest,
            rank=get_context().get_world_rank(),
        )
    LearnerWorker(layout, links).run()
