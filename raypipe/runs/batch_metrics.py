"""What a batch of scored groups says about the agent."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raypipe.tree import Group


def batch_metrics(groups: Sequence[Group], version: int) -> dict[str, float]:
    leaves = [node for group in groups for node in group.nodes() if node.kept]
    nodes = [node for group in groups for node in group.nodes()]
    rewards: dict[str, list[float]] = defaultdict(list)
    for leaf in leaves:
        for name, value in {"mean": leaf.reward or 0.0, **(leaf.reward_parts or {})}.items():
            rewards[name].append(value)
    staleness = [version - group.oldest_version() for group in groups]
    return {f"reward/{name}": fmean(values) for name, values in rewards.items()} | {
        "rollout/groups": len(groups),
        "rollout/paths": len(leaves),
        "rollout/generated_tokens": sum(len(node.action_ids) for node in nodes),
        "rollout/tool_calls": sum("query" in node.info for node in nodes),
        "rollout/truncated_observations": sum(bool(node.info.get("truncated")) for node in nodes),
        "rollout/turn_limit": fmean(leaf.finish_reason == "turn_limit" for leaf in leaves),
        "rollout/context_limit": fmean(leaf.finish_reason == "context_limit" for leaf in leaves),
        "rollout/flat_groups": fmean(not any(node.advantage for node in group.nodes()) for group in groups),
        "flow/staleness_mean": fmean(staleness),
        "flow/staleness_max": max(staleness),
    }
