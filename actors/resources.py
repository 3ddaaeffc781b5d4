"""What the roles that run a model ask of the cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import ray

from raypipe.config.recipe import Recipe
from raypipe.errors import InputError

_JEMALLOC = Path(ray.__file__).parent / "core" / "libjemalloc.so"


@dataclass(frozen=True)
class Resources:
    """Of each worker of a role."""

    cpus: float
    gpus: float
    threads: int
    runtime_env: dict[str, dict[str, str]] = field(default_factory=dict)


def share_out(recipe: Recipe, cluster: Mapping[str, float]) -> tuple[Resources, Resources]:
    """The generators' and the learner's."""
    cores, gpus = int(cluster.get("CPU", 1)), int(cluster.get("GPU", 0))
    generators, learners = recipe.generator.workers, recipe.learner.workers
    needed = generators + learners
    if recipe.model.device == "cuda" or (recipe.model.device == "auto" and gpus):
        if gpus == 0 or (gpus < needed and learners > 1):  # NCCL cannot put two ranks on one GPU.
            raise InputError(
                f"{generators} generators and {learners} learner workers do not fit on {gpus} GPUs. "
                "Lower generator.workers or learner.workers, or set model.device=cpu."
            )
        share = math.floor(1000 / math.ceil(needed / gpus)) / 1000
        each = Resources(round(min(1, cores / needed / 2), 3), share, threads=1)
        return each, each

    def on_cpus(workers: int) -> Resources:
        # Each role computes on half of the cores. It reserves fewer, so that any number of workers fits.
        cpus = round(min(0.25, cores / needed / 2), 3)
        return Resources(cpus, 0, max(1, cores // 2 // workers), _keep_freed_memory())

    return on_cpus(generators), on_cpus(learners)


def _keep_freed_memory() -> dict[str, dict[str, str]]:
    """glibc gives each large tensor's pages back and faults them in again, which can double a CPU step.

    Ray ships jemalloc, which can be told to hold on to them for a while.
    """
    if not _JEMALLOC.is_file():
        return {}
    settings = "narenas:1,oversize_threshold:0,dirty_decay_ms:600000"
    return {"env_vars": {"LD_PRELOAD": str(_JEMALLOC), "MALLOC_CONF": settings}}
