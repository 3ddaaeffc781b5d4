"""Charts, as plain values for the page to draw."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from raypipe.evaluation.metrics import relevant
from raypipe.store.stored import StoredRun

Chart = dict[str, Any]
Metrics = Mapping[int, Mapping[str, Any]]  # by step

_MAX_POINTS = 400


def evaluation_charts(run: StoredRun) -> list[Chart]:
    histories = {split: run.evaluations(split) for split in ("test", "validation")}
    charts = []
    for metric in relevant(run.task.metrics, [*histories["test"], *histories["validation"]]):
        name, series = metric.name, []
        for split, history in histories.items():
            points = [
                (entry["step"], entry[name], *entry.get("intervals", {}).get(name, [entry[name]] * 2))
                for entry in history
                if name in entry
            ]
            series.append(banded(split, points))
        charts += chart(metric.label, series)
        if metric.is_headline:
            charts += chart(f"{metric.label} on each dataset", _dataset_series(histories, name))
    return charts


def training_charts(metrics: Metrics) -> list[Chart]:
    names = sorted({name for line in metrics.values() for name in line} - {"reward/mean"})

    def under(prefix: str) -> dict[str, str]:
        return {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    return [
        *_by_step("reward", metrics, {"reward/mean": "reward"}),
        *_by_step("reward of each task", metrics, under("task_reward/")),
        *_by_step("share of each task", metrics, under("task_share/")),
        *_by_step("parts of the reward", metrics, under("reward/")),
        *_by_step("share of groups that teach nothing", metrics, {"rollout/flat_groups": "no advantage"}),
        *_by_step("entropy", metrics, {"learner/entropy": "entropy"}),
        *_by_step("gradient norm", metrics, {"learner/grad_norm": "norm"}),
        *_by_step("gap between sampler and learner", metrics, {"learner/sampler_gap": "gap"}),
    ]


def time_charts(metrics: Metrics) -> list[Chart]:
    spent = {step: seconds_by_role(line) for step, line in metrics.items() if "time/step_s" in line}

    def of_role(role: str) -> list[Chart]:
        lines = {step: roles[role] for step, roles in spent.items()}
        names = {name: name for line in lines.values() for name in line}
        return _by_step(f"{role}: seconds a step", lines, names, is_stacked=True)

    stages = {"time/generation_s": "generators", "time/tools_s": "tools", "time/judging_s": "judges"}
    staleness = {"flow/staleness_mean": "mean", "flow/staleness_max": "oldest"}
    tokens = {"learner/packed_tokens": "computed", "learner/path_tokens": "without sharing"}
    return [
        *of_role("learner"),
        *of_role("generators"),
        *_by_step("evaluation: seconds beside each step", metrics, {"time/evaluating_s": "evaluating"}),
        *_by_step("seconds that a group's branches waited for", metrics, stages, is_stacked=True),
        *_by_step("staleness, in versions of the weights", metrics, staleness),
        *_by_step("tokens trained", metrics, tokens),
        *_by_step("generators at work", metrics, {"flow/generators": "generators"}),
    ]


def seconds_by_role(line: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Split a step's seconds by activity, for the learner and for the generators.

    Evaluation is not among them, since it runs beside sampling.
    """
    step, learn, wait = (line[f"time/{name}_s"] for name in ("step", "learn", "wait"))
    idle = min(step, line["time/held_back_s"])
    blocked = min(step - idle, line.get("time/blocked_s", 0))
    waiting = {"waiting for weights": blocked} if "time/blocked_s" in line else {}
    return {
        "learner": {
            "learning": learn,
            "waiting for groups": wait,
            "publishing and checkpoints": step - learn - wait,
        },
        "generators": {"sampling": step - idle - blocked, "held back": idle, **waiting},
    }


def chart(
    title: str, series: list[dict[str, Any]], axis: str = "step", is_stacked: bool = False
) -> list[Chart]:
    """Return a list of one chart, or an empty list if no series has a point."""
    series = [each for each in series if each["x"]]
    return [{"title": title, "axis": axis, "series": series, "is_stacked": is_stacked}] if series else []


def banded(name: str, points: Sequence[tuple[float, ...]]) -> dict[str, Any]:
    """Return a series with a band. Each point is (x, y, low, high)."""
    return {"name": name} | {key: [p[n] for p in points] for n, key in enumerate(("x", "y", "low", "high"))}


def series_of(name: str, runs: Sequence[Metrics], key: str) -> dict[str, Any]:
    """Return the series of the metric `key`, averaged over the runs, and over nearby steps in a long run."""
    width = steps_a_point(max(max(metrics, default=0) for metrics in runs))
    bins: dict[int, list[tuple[int, float]]] = {}
    for metrics in runs:
        for step, line in metrics.items():
            if line.get(key) is not None:
                bins.setdefault((step - 1) // width, []).append((step, line[key]))
    points = [[fmean(column) for column in zip(*bins[place], strict=True)] for place in sorted(bins)]
    return {"name": name, "x": [x for x, _ in points], "y": [y for _, y in points]}


def steps_a_point(steps: int) -> int:
    """Return how many steps are averaged into each point of a chart."""
    return max(1, -(-steps // _MAX_POINTS))


def _by_step(title: str, metrics: Metrics, names: Mapping[str, str], is_stacked: bool = False) -> list[Chart]:
    return chart(title, [series_of(name, [metrics], key) for key, name in names.items()], "step", is_stacked)


def _dataset_series(histories: Mapping[str, list[dict[str, Any]]], metric: str) -> list[dict[str, Any]]:
    series: dict[str, dict[str, Any]] = {}
    for split, history in histories.items():
        for entry in history:
            for dataset, values in entry.get("datasets", {}).items():
                if metric in values:
                    name = dataset if split == "test" else f"{dataset} ({split})"
                    own = series.setdefault(name, {"name": name, "x": [], "y": []})
                    own["x"].append(entry["step"])
                    own["y"].append(values[metric])
    return list(series.values())
