"""A comparison's conclusion, in sentences."""

from collections.abc import Sequence
from typing import Any

from raypipe.evaluation.metrics import ACCURACY, ANSWER_METRICS, REWARD, Metric

Group = dict[str, Any]


def verdicts(comparison: dict[str, Any], metric: Metric, metrics: Sequence[Metric]) -> list[str]:
    """Return for each group after the first which is better, whether that is clear, and on what questions."""
    first, *others = groups = comparison["groups"]
    if not others:
        return ["All the runs are of one recipe, so there is no other to set it against."]
    metric = _named(metric, groups, metrics)
    return [_verdict(first, other, metric, _basis(comparison, metric)) for other in others]


def grouping_notes(groups: list[Group], metric: Metric, metrics: Sequence[Metric]) -> list[str]:
    """Return a sentence for each group of several runs, with each run's own score."""
    metric, notes = _named(metric, groups, metrics), []
    for group in groups:
        if len(runs := group["runs"]) > 1:
            scores = (
                f"{run[metric.name]:.{metric.decimals}f} (seed {run['seed']})"
                for run in runs
                if metric.name in run
            )
            notes.append(
                f"The {len(runs)} runs of {group['name']} have the same settings, so they were grouped and "
                f"averaged. Each one's {metric.label}: {', '.join(scores) or 'unknown'}."
            )
    return notes


def _basis(comparison: dict[str, Any], metric: Metric) -> str:
    """Return a sentence on how many of the questions a metric rests on, and which runs lack the others."""
    coverage, is_reward = comparison["coverage"], REWARD.name in metric.name.split("/")
    used = comparison["questions"] - (coverage["unrewarded"] if is_reward else 0)
    gaps = [
        f"{run} has no {what} for {count:,}"
        for run, counts in coverage["runs"].items()
        for what in (("result", "reward") if is_reward else ("result",))
        if (count := counts[f"no_{what}"])
    ]
    if not gaps:
        return f"This rests on all {used:,} questions."
    return f"This rests on {used:,} of {coverage['asked']:,} questions: {', and '.join(gaps)}."


def _verdict(first: Group, other: Group, metric: Metric, basis: str) -> str:
    if not (gain := other["difference"].get(metric.name)):
        return f"{other['name']} and {first['name']} do not both report {metric.label}."
    if gain["mean"] >= 0:
        ahead, behind, (lead, low, high) = other, first, (gain[end] for end in ("mean", "low", "high"))
    else:
        ahead, behind, (lead, low, high) = first, other, (0 - gain[end] for end in ("mean", "high", "low"))
    form = f".{metric.decimals}f"
    scores = " against ".join(f"{group['figures'][metric.name]['mean']:{form}}" for group in (ahead, behind))
    size = f"{metric.label} {scores}. The lead is {lead:{form}}, and its 95% interval"
    interval = f"({low:+{form}} to {high:+{form}})"
    if low <= 0:
        pair = f"{ahead['name']} and {behind['name']}"
        return f"No clear difference between {pair}: {size} {interval} includes zero. {basis}"
    word = "better" if metric.is_headline or metric == ACCURACY else "higher"  # More tokens are not better.
    return f"{ahead['name']} is {word} than {behind['name']}: {size} {interval} excludes zero. {basis}"


def _named(metric: Metric, groups: list[Group], metrics: Sequence[Metric]) -> Metric:
    """Return the metric, or in place of accuracy the one that it copies, which is the one in the tables."""
    if metric != ACCURACY:
        return metric
    scores = [group["figures"] for group in groups]
    candidates = (*ANSWER_METRICS, *metrics)  # Exact match comes before F1, which may happen to equal it.
    copied = (m for m in candidates if all(m.name in f and f[m.name] == f.get(metric.name) for f in scores))
    return next(copied, ACCURACY)
