"""Putting the roles on the cluster's nodes."""

import ctypes
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.launch.layout import Layout, Role
from raypipe.util.errors import RunError

if TYPE_CHECKING:
    from raypipe.util.cores import CoreShare

# By default glibc unmaps each large tensor's pages and faults them in again, which can double a CPU step.
_MALLOC = {"mmap_max": 0, "trim_threshold": 1 << 40, "arena_max": 1, "hugetlb": 1}
ALLOCATOR = {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())}


def on_driver_node() -> dict[str, Any]:
    """Return the options that put a lightweight actor on the driver's node.

    That node lasts as long as the run, and an actor there keeps no other node from being released.
    """
    node = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def actor_options(role: Role) -> dict[str, Any]:
    return {"num_cpus": role.cpus, "num_gpus": role.gpus, "resources": role.node_kind}


def threads_here(role: Role) -> int:
    """Return the number of threads for one of the role's workers on this node."""
    return role.threads(_cores_here())


def share_of_cores(layout: Layout, run: str, name: str) -> "CoreShare | None":
    """Return a dynamic share of the cores for the torch engine or the learner, or None for fixed threads.

    A deterministic run gets None because the thread count affects rounding, and a vLLM run because vLLM's
    thread count is fixed.
    """
    from raypipe.util.cores import CoreShare

    recipe = layout.recipe
    if recipe.model.device != "cpu" or recipe.run.deterministic or recipe.generator.engine != "torch":
        return None
    if not ray.is_initialized() or any(role.has_model and not role.gpus for role in layout.served.values()):
        return None  # Roles in one process have one thread count, and a judge's model takes a fixed share.
    context = ray.get_runtime_context()
    return CoreShare(Path(context.get_temp_dir(), context.get_session_name(), run), name, int(_cores_here()))


def _cores_here() -> float:
    if not ray.is_initialized():
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    here = ray.get_runtime_context().get_node_id()
    return next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)


def keep_freed_memory(layout: Layout) -> dict[str, dict[str, str]]:
    """Return a runtime_env in which malloc keeps freed memory, or an empty one if the model is on a GPU."""
    return {"env_vars": ALLOCATOR} if layout.recipe.model.device == "cpu" else {}


def release_freed_memory() -> None:
    """Give the memory that malloc has kept back to the system, if this is glibc's malloc."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def placement_error(role: Role, seconds: float) -> RunError:
    """Return the error for a role that found no node, which names the resources that are short."""
    free, total = ray.available_resources(), ray.cluster_resources()
    workers = role.min_workers if role.name == "learner" else 1
    short = [name for name, amount in role.needs.items() if free.get(name, 0) < workers * amount]
    lack = ", ".join(f"{free.get(name, 0):g} of {total.get(name, 0):g} {name} free" for name in short)
    return RunError(
        f"The {role.name} could not be placed within cluster.placement_s = {seconds:g} s. "
        f"It asks for {workers} x ({role.describe_needs()}), and the cluster has "
        f"{lack or 'enough, but not on one node'}. See `ray status` for what the autoscaler is doing."
    )
