"""Whether the object store and the GPUs are large enough for a model, for `plan` and `train`."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from raypipe.commands import memory
from raypipe.config.recipe import Recipe
from raypipe.launch.layout import Layout, this_machine
from raypipe.launch.nodes import Cluster
from raypipe.launch.nvidia import card_bytes
from raypipe.models.hub import fetch_model
from raypipe.models.memory import ModelSize, model_size
from raypipe.util.errors import InputError

OBJECT_STORE = "object_store_memory"  # Ray's name for a node's object store, as a resource.
_LARGE_CARD = 80 * 2**30
_SMALL_MODEL_BYTES = 0.3e9  # Up to this size on disk, Ray's default store holds every version.
_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file with the limit, and the uses of memory that cannot be reclaimed.
_CGROUP_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def size_unless_small(recipe: Recipe) -> ModelSize | None:
    """Return the model's size, or None for a small model on a CPU. Counting takes seconds to import."""
    on_disk = sum(file.stat().st_size for file in fetch_model(recipe.model.name).glob("*.safetensors"))
    return model_size(recipe.model) if recipe.model.device == "cuda" or on_disk > _SMALL_MODEL_BYTES else None


def private_store_bytes(recipe: Recipe, model: ModelSize) -> int:
    """Return the size for a private Ray's object store: Ray's default, or more if the weights need it.

    It takes at most half of the free memory, and no more than /dev/shm holds.
    """
    free, shared = free_memory(), 0.95 * _free_shared_memory()
    default = min(0.3 * free, 200e9, max(10e9, shared))
    largest = min(0.5 * free, shared)
    return int(max(default, min(_wanted(recipe, model, has_learner=True), largest)))


def check_object_store(layout: Layout, model: ModelSize, cluster: Cluster | None) -> str:
    """Say how large the object store must be. Raise InputError if every step's weights would go to disk."""
    needs = f"the weights take up to {_gb(_weights(layout, model, cluster))}"
    if not cluster:
        return f"on the driver's node {needs}; this machine was not checked"
    if cluster.nodes[0][OBJECT_STORE] < 2 * memory.version_bytes(model):
        raise InputError(_small_store(layout, model, cluster))
    return f"the object store has {_gb(cluster.nodes[0][OBJECT_STORE])}, {needs}"


def store_warnings(layout: Layout, model: ModelSize, cluster: Cluster | None) -> list[str]:
    """Return a warning if the object store cannot hold all the versions of the weights that a run keeps."""
    is_small = cluster and cluster.nodes[0][OBJECT_STORE] < _weights(layout, model, cluster)
    return [_small_store(layout, model, cluster)] if cluster and is_small else []


def gpu_warnings(layout: Layout, model: ModelSize, cluster: Cluster | None) -> list[str]:
    """Return a warning if the learner's estimate is more than a GPU holds.

    If raypipe chose the learner's workers itself, for GPUs that it can see, that raises InputError instead.
    """
    recipe, share = layout.recipe, layout.learner.gpus
    if not share:
        return []
    beside = math.floor(1 / share) - 1  # the generators that may share the learner's GPU
    needed = memory.learner_memory(recipe, model).each_gpu
    needed += beside * memory.generator_memory(recipe, model).each_gpu
    is_all_here = cluster and not cluster.can_grow and cluster.resources.get("GPU") == this_machine()["GPU"]
    card = card_bytes() if is_all_here else None
    if needed <= (card or _LARGE_CARD):
        return []
    message = (
        f"With learner.workers = {recipe.learner.workers}, each of the learner's GPUs needs about "
        f"{_gb(needed)}, and {f'has {_gb(card)}' if card else 'a card of 80 GB holds less'}. Give the "
        "learner more GPUs, or set learner.zero=3, learner.offload=optimizer or model.lora.rank=16."
    )
    if card and "learner.workers" in layout.division:
        raise InputError(f"{message} To try it anyway, set learner.workers={recipe.learner.workers}.")
    return [message]


def _weights(layout: Layout, model: ModelSize, cluster: Cluster | None) -> float:
    """Return the most bytes of weights that the object store on the driver's node holds."""
    return memory.stored_bytes(model, _may_hold_learner(layout, cluster))


def _may_hold_learner(layout: Layout, cluster: Cluster | None) -> bool:
    return not cluster or all(cluster.nodes[0].get(name) for name in layout.learner.needs)


def _wanted(recipe: Recipe, model: ModelSize, has_learner: bool) -> float:
    return 1.05 * (memory.stored_bytes(model, has_learner) + recipe.flow.max_queue_bytes)


def _small_store(layout: Layout, model: ModelSize, cluster: Cluster) -> str:
    wanted = _wanted(layout.recipe, model, _may_hold_learner(layout, cluster))
    fix = (
        "Free some memory, or enlarge /dev/shm: in Docker, with --shm-size."
        if cluster.is_local
        else f"Start Ray on that node with --object-store-memory={math.ceil(wanted / 1e9)}000000000."
    )
    return (
        f"The object store on the driver's node has {_gb(cluster.nodes[0][OBJECT_STORE])}, and the weights "
        f"take up to {_gb(_weights(layout, model, cluster))}, so Ray will spill them to disk. {fix}"
    )


def free_memory() -> float:
    """Return the bytes that are free, within what is left of any limit of this container."""
    free: float = psutil.virtual_memory().available
    for file, uses in _CGROUP_FILES.items():
        with suppress(OSError, ValueError):  # With no limit, the file says "max".
            limit = int((_CGROUP / file).read_text())
            lines = (_CGROUP / file).with_name("memory.stat").read_text().splitlines()
            used = sum(int(size) for name, size in map(str.split, lines) if name in uses)
            free = min(free, max(0, limit - used))
    return free


def _free_shared_memory() -> float:
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
