"""A comparison as text, and its curves as a picture."""

import io
from collections.abc import Sequence
from typing import Any

from raypipe.commands.compare.verdicts import grouping_notes, verdicts
from raypipe.evaluation.metrics import Metric, relevant
from raypipe.evaluation.tables import lay_out_table

_CURVE_ROWS = 6
AXIS_LABELS = {
    "step": "steps",
    "generated_tokens": "generated tokens",
    "tool_calls": "tool calls",
    "distinct_tokens": "distinct tokens",
    "calls_made": "tool calls made",
}


def comparison_in_words(comparison: dict[str, Any], metrics: Sequence[Metric], metric: Metric) -> str:
    """Return the verdict on one `metric`, tables of all the `metrics`, and that one's curves."""
    groups = comparison["groups"]
    first, *others = groups
    sections = [
        "\n".join([*verdicts(comparison, metric, metrics), *grouping_notes(groups, metric, metrics)]),
        f"On the same {comparison['questions']} {comparison['split']} questions. "
        "In brackets: 95% intervals, over the questions and the seeds.",
        lay_out_table(metric_rows(groups, "figures", metrics)),
    ]
    if others:
        sections += [
            f"Paired differences from {first['name']}:",
            lay_out_table(metric_rows(others, "difference", metrics)),
        ]
    if each_run := run_rows(groups, metrics):
        sections += ["Each run:", lay_out_table(each_run)]
    if first["settings"]:
        sections += ["Recipe keys that differ:", lay_out_table(setting_rows(groups))]
    if any(len(group["curve"]) > 1 for group in groups):
        sections += [
            "What each run had spent on training, on average:",
            _curves(groups, comparison["axes"], metric),
        ]
    if comparison["warnings"]:
        sections.append("\n".join(f"Warning: {warning}" for warning in comparison["warnings"]))
    return "\n\n".join(sections)


def plot_curves(comparison: dict[str, Any], metric: Metric, kind: str) -> bytes:
    """Return an image, in the format `kind`, with a panel for each axis. A band spans the seeds."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    panels = figure.subplots(1, len(comparison["axes"]), sharey=True)
    for panel, axis in zip(panels, comparison["axes"], strict=True):
        for group in comparison["groups"]:
            points = [
                each for each in group["curve"] if each[axis] is not None and metric.name in each["figures"]
            ]
            spent = [each[axis] for each in points]
            mean, low, high = (
                [p["figures"][metric.name][end] for p in points] for end in ("mean", "low", "high")
            )
            (line,) = panel.plot(spent, mean, marker="o", markersize=3)
            panel.fill_between(spent, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        panel.set_xlabel(AXIS_LABELS.get(axis, axis))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"{comparison['split']} {metric.label}")
    names = [group["name"] for group in comparison["groups"]]
    for text in figure.legend(panels[0].lines, names, loc="outside upper center", ncols=4).get_texts():
        text.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=110)
    return picture.getvalue()


def setting_rows(groups: list[dict[str, Any]]) -> list[list[str]]:
    """Return a table of the recipe keys that differ, with a column for each group."""
    rows = [[key, *(_setting(group["settings"][key]) for group in groups)] for key in groups[0]["settings"]]
    return [["", *(group["name"] for group in groups)], *rows]


def metric_rows(groups: list[dict[str, Any]], key: str, metrics: Sequence[Metric]) -> list[list[str]]:
    """Return a table of metrics, with a column for each group. `key` is "figures" or "difference"."""
    rows = [["", *(group["name"] for group in groups)]]
    if key == "figures":
        rows.append(["method", *(f"{group['method']}, {_steps(group)}" for group in groups)])
        rows.append(["seeds", *(", ".join(str(run["seed"]) for run in group["runs"]) for group in groups)])
    sign = "+" if key == "difference" else ""
    for metric in metrics:
        if any(found := [group[key].get(metric.name) for group in groups]):
            rows.append(
                [metric.label, *(metric.format(**each, sign=sign) if each else "-" for each in found)]
            )
    return rows


def run_rows(groups: list[dict[str, Any]], metrics: Sequence[Metric]) -> list[list[str]]:
    """Return a table of each run's own headline metrics. It is empty unless some runs were grouped."""
    runs = [(group["name"], run) for group in groups for run in group["runs"]]
    if len(runs) == len(groups):
        return []
    shown = [each for each in relevant(metrics, [run for _, run in runs]) if each.is_headline]
    rows = [
        [name, str(run["seed"]), str(run["step"])]
        + [f"{run[each.name]:.{each.decimals}f}" if each.name in run else "-" for each in shown]
        + [run["dir"]]
        for name, run in runs
    ]
    return [["", "seed", "step", *(each.label for each in shown), "run"], *rows]


def _steps(group: dict[str, Any]) -> str:
    first = min(run["step"] for run in group["runs"])
    return f"step {first}" if first == group["step"] else f"steps {first} to {group['step']}"


def _curves(groups: list[dict[str, Any]], axes: list[str], metric: Metric) -> str:
    """Return a table of a few evenly spaced points on each group's curve."""
    rows = [["", *(AXIS_LABELS.get(axis, axis) for axis in axes), metric.label]]
    for group in groups:
        curve = group["curve"]
        for place in sorted({round(n * (len(curve) - 1) / (_CURVE_ROWS - 1)) for n in range(_CURVE_ROWS)}):
            spent = ("-" if curve[place][axis] is None else f"{curve[place][axis]:,.0f}" for axis in axes)
            score = curve[place]["figures"].get(metric.name)
            rows.append(["" if place else group["name"], *spent, f"{score['mean']:.3f}" if score else "-"])
    return lay_out_table(rows)


def _setting(value: object) -> str:
    return "-" if value is None else str(value)
