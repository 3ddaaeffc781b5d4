"""The training metrics of a batch of scored groups."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from raypipe.data.mixing import member_of
from raypipe.tasks.base import Task
from raypipe.tree import Group


def batch_metrics(groups: Sequence[Group], version: int, task: Task) -> dict[str, float]:
    """Return a batch's reward, search, rollout and staleness metrics. Staleness is relative to `version`."""
    leaves = [leaf for group in groups for leaf in group.kept_leaves()]
    nodes = [node for group in groups for node in group.nodes()]
    rewards: dict[str, list[float]] = defaultdict(list)
    for leaf in leaves:
        for name, value in {**(leaf.reward_parts or {}), "mean": leaf.reward or 0.0}.items():
            rewards[name].append(value)
    searches = [search for group in groups if (search := group.trees[0].nodes[0].info.get("search"))]
    flat = [group for group in groups if not any(node.advantage for node in group.nodes())]
    staleness = [version - group.oldest_version() for group in groups]
    return {f"reward/{name}": fmean(values) for name, values in rewards.items()} | {
        **{
            f"search/{name}": fmean(each[name] for each in searches)
            for search in searches[:1]
            for name in search
        },
        **_member_metrics(groups, task),
        "rollout/groups": len(groups),
        "rollout/paths": len(leaves),
        **{f"rollout/{name}": count for name, count in task.cost(nodes).items()},
        "rollout/truncated_observations": sum(bool(node.info.get("truncated")) for node in nodes),
        "rollout/turn_limit": fmean(leaf.finish_reason == "turn_limit" for leaf in leaves),
        "rollout/context_limit": fmean(leaf.finish_reason == "context_limit" for leaf in leaves),
        "rollout/flat_groups": len(flat) / len(groups),
        "rollout/flat_tokens": task.cost(node for each in flat for node in each.nodes())["generated_tokens"],
        "flow/staleness_mean": fmean(staleness),
        "flow/staleness_max": max(staleness),
    }


def _member_metrics(groups: Sequence[Group], task: Task) -> dict[str, float]:
    """Return the share of the groups that each task of a mix has, and the mean reward of any that it has."""
    metrics = {}
    for name in task.recipe.weights:
        own = [group for group in groups if member_of(group.dataset) == name]
        metrics[f"task_share/{name}"] = len(own) / len(groups)
        if rewards := [leaf.reward or 0.0 for group in own for leaf in group.kept_leaves()]:
            metrics[f"task_reward/{name}"] = fmean(rewards)
    return metrics
