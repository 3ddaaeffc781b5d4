"""Describes the Ray cluster that this process is connected to."""

from contextlib import suppress
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypipe.launch.nodes import Cluster

_HEAD = "node:__internal_head__"
_ASK_HEAD_S = 30


def describe_cluster(is_local: bool) -> Cluster:
    """Return the nodes that are up, with this one first, and whether more may be added."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    head = next((node["NodeID"] for node in nodes if _HEAD in node["Resources"]), None)
    is_fixed = is_local or (head is not None and _is_fixed(head, here))
    return Cluster([node["Resources"] for node in nodes], can_grow=not is_fixed, is_local=is_local)


def _is_fixed(head: str, here: str) -> bool:
    """Return whether the cluster certainly has no autoscaler. In any doubt, it may have one."""
    session = ray.get_runtime_context().get_session_name()
    if head == here:
        return monitor_only_reports(session)
    on_head = NodeAffinitySchedulingStrategy(head, soft=False)
    asking = ray.remote(monitor_only_reports).options(num_cpus=0, scheduling_strategy=on_head).remote(session)
    with suppress(ray.exceptions.RayError):
        return ray.get(asking, timeout=_ASK_HEAD_S)
    return False


def monitor_only_reports(session: str) -> bool:
    """Return whether this machine runs the session's monitor, with no configuration to start nodes from.

    Ray has no call that says whether a cluster autoscales. Its monitor process is the autoscaler, in both
    versions, if it was given a configuration. Where the autoscaler runs elsewhere, as with KubeRay's, the
    head has no monitor at all.
    """
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_monitor = any(Path(word).name == "monitor.py" and "autoscaler" in word for word in words)
        if is_monitor and any(word.startswith("--logs-dir=") and session in word for word in words):
            return not any(word.startswith("--autoscaling-config") for word in words)
    return False
