"""Putting the roles on the cluster's nodes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.errors import RunError
from raypipe.runs.layout import Layout, Role

if TYPE_CHECKING:
    from raypipe.cores import CoreShare

_JEMALLOC = Path(ray.__file__).parent / "core" / "libjemalloc.so"


def beside_the_driver() -> dict[str, Any]:
    """For light actors. That node lasts as long as the run, and they keep no other from being freed."""
    node = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def actor_options(role: Role) -> dict[str, Any]:
    return {"num_cpus": role.cpus, "num_gpus": role.gpus, "resources": role.node_kind}


def threads_here(role: Role) -> int:
    return role.threads(_cores_here())


def share_of_cores(layout: Layout, run: str, name: str) -> "CoreShare | None":
    """For the torch engine and the learner. The number of threads affects rounding, and vLLM's is fixed."""
    from raypipe.cores import CoreShare

    recipe, context = layout.recipe, ray.get_runtime_context()
    if recipe.model.device != "cpu" or recipe.run.deterministic or recipe.generator.engine != "torch":
        return None
    return CoreShare(Path(context.get_temp_dir(), context.get_session_name(), run), name, int(_cores_here()))


def _cores_here() -> float:
    here = ray.get_runtime_context().get_node_id()
    return next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)


def keep_freed_memory(layout: Layout) -> dict[str, dict[str, str]]:
    """Only for a local run: another node may keep its jemalloc elsewhere."""
    is_wanted = layout.recipe.model.device == "cpu" and layout.is_local
    return {"env_vars": allocator()} if is_wanted and allocator() else {}


def allocator() -> dict[str, str]:
    """glibc gives each large tensor's pages back and faults them in again, which can double a CPU step.

    Ray ships jemalloc, which can be told to hold on to them for a while.
    """
    settings = "narenas:1,oversize_threshold:0,dirty_decay_ms:600000"
    return {"LD_PRELOAD": str(_JEMALLOC), "MALLOC_CONF": settings} if _JEMALLOC.is_file() else {}


def unplaced(role: Role, seconds: float) -> RunError:
    free, whole = ray.available_resources(), ray.cluster_resources()
    together = role.fewest if role.name == "learner" else 1
    short = [name for name, amount in role.needs.items() if free.get(name, 0) < together * amount]
    lack = ", ".join(f"{free.get(name, 0):g} of {whole.get(name, 0):g} {name} free" for name in short)
    needs = " and ".join(f"{amount:g} {name}" for name, amount in role.needs.items())
    return RunError(
        f"The {role.name} could not be placed within cluster.placement_s = {seconds:g} s. "
        f"It asks for {together} x ({needs}), and the cluster has {lack or 'enough, but not on one node'}. "
        "See `ray status` for what the autoscaler is doing."
    )
