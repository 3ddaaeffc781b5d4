"""Runs the learner's workers: under Ray Train, unless there is only one, on this machine."""

import os
import tempfile
from datetime import timedelta
from typing import Any

from actors.runtime.nodes import describe_cluster
from actors.runtime.patches import free_resources_by_node
from actors.runtime.placement import actor_options, keep_freed_memory
from actors.workers.events import LearnerLinks
from raypipe.launch.layout import Layout
from raypipe.launch.nodes import has_room_for_learner, learner_fits_one_node
from raypipe.launch.nvidia import check_driver


class Trainer:
    """The actor that runs the learner. Ray Train's workers belong to it, and die with it."""

    def fit(self, layout: Layout, links: LearnerLinks) -> None:
        """Train, and block until the workers end."""
        if layout.has_lone_learner:
            with tempfile.TemporaryDirectory() as scratch:
                _run_worker(layout, links, f"file://{scratch}/rendezvous", rank=0)
        else:
            _fit_under_ray_train(layout, links)


def trainer_options(layout: Layout) -> dict[str, Any]:
    """Return the Trainer's actor options. It needs resources only if it is itself the one worker."""
    if not layout.has_lone_learner:
        return {}
    return actor_options(layout.learner) | {"runtime_env": keep_freed_memory(layout)}


def placement_strategy(layout: Layout) -> str:
    """Return Ray's strategy for the learner's workers, which stay on one node if any that is up holds them.

    Across nodes, the gradients of every pack cross the network. PACK only tries to avoid that.
    """
    cluster = describe_cluster(layout.is_local)
    # Another job may hold a part of every node, and only an autoscaler could then find a whole one.
    is_free = cluster.can_grow or any(has_room_for_learner(layout, node) for node in free_resources_by_node())
    return (
        "STRICT_PACK"
        if is_free and learner_fits_one_node(layout, cluster.nodes, cluster.can_grow)
        else "PACK"
    )


def _fit_under_ray_train(layout: Layout, links: LearnerLinks) -> None:
    from ray.train import RunConfig, ScalingConfig, get_context
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    recipe, role = layout.recipe, layout.learner
    os.environ["RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"] = str(recipe.cluster.silence_s)
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # Paths may start from the job's working directory.
    # We do not use this watcher, which Ray may put on any node, such as a generator's that should be freed.
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
    # Checkpoints are ours, in the run directory; Ray Train keeps only its own metadata here.
    with tempfile.TemporaryDirectory() as scratch:
        run = {"name": links.run, "storage_path": scratch, "worker_runtime_env": keep_freed_memory(layout)}
        settings: dict[str, Any] = {
            "run_config": RunConfig(**run),  # type: ignore[arg-type]
            "scaling_config": ScalingConfig(
                num_workers=role.min_workers,
                use_gpu=role.gpus > 0,
                resources_per_worker=role.needs,
                placement_strategy=placement_strategy(layout),
            ),
        }
        # Ray Train's own rendezvous listens on every address, so a local run uses a `file://` one.
        # Several GPUs need the rest of Ray Train's set-up, and so use its rendezvous.
        rendezvous = f"file://{scratch}/rendezvous" if layout.is_local and not role.gpus else None

        # A closure, since Ray Train shows its config on the dashboard, and a recipe may hold a password.
        def work() -> None:
            _run_worker(layout, links, rendezvous, get_context().get_world_rank())

        if rendezvous:
            DataParallelTrainer(work, **settings).fit()
        else:
            from ray.train.torch import TorchTrainer

            from actors.workers.rendezvous import NodeTorchConfig

            TorchTrainer(
                work, torch_config=NodeTorchConfig(timeout_s=int(2 * recipe.run.timeout_s)), **settings
            ).fit()


def _run_worker(layout: Layout, links: LearnerLinks, rendezvous: str | None, rank: int) -> None:
    links.host.placed.options(max_task_retries=-1).remote(links.label)
    if layout.learner.gpus:
        check_driver()
    # Imported here, so that only the workers hold torch in memory.
    import torch.distributed as dist

    from actors.workers.learner import LearnerWorker

    if rendezvous:
        dist.init_process_group(
            "nccl" if layout.learner.gpus else "gloo",
            rendezvous,
            timedelta(seconds=2 * layout.recipe.run.timeout_s),
            world_size=layout.learner.min_workers,
            rank=rank,
        )
    LearnerWorker(layout, links).run()
