"""What the roles that run a model ask of the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass

from raypipe.config.recipe import Recipe
from raypipe.errors import InputError


@dataclass(frozen=True)
class Resources:
    """Of each worker of a role."""

    cpus: float
    gpus: int
    threads: int


def share_out(recipe: Recipe, cluster: Mapping[str, float]) -> tuple[Resources, Resources]:
    """The generators' and the learner's."""
    cores, gpus = int(cluster.get("CPU", 1)), int(cluster.get("GPU", 0))
    generators, learners = recipe.generator.workers, recipe.learner.workers
    needed = generators + learners
    if recipe.model.device == "cuda" or (recipe.model.device == "auto" and gpus):
        if gpus < needed:
            raise InputError(
                f"Each generator and learner worker needs a GPU: {needed} in all, and there are {gpus}. "
                "Lower generator.workers or learner.workers, or set model.device=cpu."
            )
        each = Resources(cpus=min(1, cores / needed), gpus=1, threads=max(1, cores // needed))
        return each, each
    # Little is reserved, since the roles take turns at being busy: the learner may use every core.
    cpus = round(min(0.25, cores / needed / 2), 3)
    return (
        Resources(cpus, gpus=0, threads=max(1, cores // 2 // generators)),
        Resources(cpus, gpus=0, threads=max(1, cores // learners)),
    )
