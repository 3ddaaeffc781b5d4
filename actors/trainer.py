"""Runs the learner's workers under Ray Train."""

import tempfile

from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from actors.learner import LearnerLinks, LearnerWorker
from actors.resources import Resources
from raypipe.config.recipe import Recipe


def fit(name: str, recipe: Recipe, links: LearnerLinks, resources: Resources) -> None:
    """Blocks until the workers end, as they also do once the actors that they call are gone."""
    # Checkpoints are ours, in the run directory; Ray Train only keeps notes here.
    with tempfile.TemporaryDirectory() as scratch:
        trainer = TorchTrainer(
            # A closure, since Ray Train shows its config on the dashboard, and a recipe may hold a password.
            lambda: LearnerWorker(recipe, links, resources).run(),
            torch_config=TorchConfig(timeout_s=int(recipe.run.timeout_s) + 60),
            scaling_config=ScalingConfig(
                num_workers=recipe.learner.workers,
                use_gpu=resources.gpus > 0,
                resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus},
            ),
            run_config=RunConfig(name=name, storage_path=scratch, worker_runtime_env=resources.runtime_env),  # type: ignore[call-arg]
        )
        trainer.fit()
