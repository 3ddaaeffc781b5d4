"""The content of a comparison's HTML page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from raypipe.commands.compare.comparison import metrics_of
from raypipe.commands.compare.verdicts import grouping_notes, verdicts
from raypipe.commands.compare.views import AXIS_LABELS, metric_rows, run_rows, setting_rows
from raypipe.evaluation.metrics import Metric
from raypipe.reporting.viewing import charts
from raypipe.reporting.viewing.answers import side_by_side
from raypipe.reporting.viewing.blocks import charts_block, explorer_block, notes_block, table_block
from raypipe.reporting.viewing.spending import bottleneck_of, costs, timeline
from raypipe.reporting.viewing.trees import GROUPS
from raypipe.store.stored import StoredRun

_COMPARED = {
    "reward/mean": "reward",
    "learner/entropy": "entropy",
    "time/step_s": "seconds a step",
    "flow/staleness_mean": "staleness",
}


def comparison_page(
    comparison: dict[str, Any], stored: Sequence[StoredRun], metric: Metric
) -> dict[str, Any]:
    """Return the content of the page for a comparison of the `stored` runs."""
    groups, split, declared = comparison["groups"], comparison["split"], metrics_of(stored)
    by_name = {run.shown: run for run in stored}
    runs = {group["name"]: [by_name[each["dir"]] for each in group["runs"]] for group in groups}
    metrics = {name: [run.metrics() for run in alike] for name, alike in runs.items()}
    shown = _shown_runs(runs)
    curves = [
        chart
        for axis in comparison["axes"]
        for chart in charts.chart(
            metric.label, [_curve(group, axis, metric.name) for group in groups], AXIS_LABELS.get(axis, axis)
        )
    ]
    training = [
        chart
        for key, title in _COMPARED.items()
        for chart in charts.chart(
            title, [charts.series_of(name, each, key) for name, each in metrics.items()]
        )
    ]
    answers = {
        name: run.predictions(split, run.evaluations(split)[-1]["step"]) for name, run in shown.items()
    }
    conclusions = verdicts(comparison, metric, declared)
    tabs = {
        "Learning": [
            notes_block(conclusions + grouping_notes(groups, metric, declared), len(conclusions)),
            table_block(
                "At the end, with 95% intervals over questions and seeds",
                metric_rows(groups, "figures", declared),
            ),
            table_block(
                f"Paired differences from {groups[0]['name']}, with 95% intervals",
                metric_rows(groups[1:], "difference", declared),
            ),
            table_block("Each run", run_rows(groups, declared)),
            charts_block("Against what training spent", curves, "Bands span the seeds."),
            charts_block("In training", training, "Means over the seeds."),
        ],
        "Trees": [explorer_block(shown, max(1, GROUPS // len(shown)))],
        "Answers": [side_by_side(answers, next(iter(shown.values())).task)],
        "Time": [table_block("Means over the seeds", _time_rows(runs))],
        "Recipes": [table_block("Keys that differ", setting_rows(groups))],
    }
    about = [f"{len(by_name)} runs", f"on the same {comparison['questions']:,} {split} questions"]
    return {"title": ", ".join(runs), "about": about, "warnings": comparison["warnings"], "tabs": tabs}


def _shown_runs(groups: dict[str, list[StoredRun]]) -> dict[str, StoredRun]:
    """Return the runs whose trees and answers are shown: each group's first, or all of an only group."""
    runs = [
        (name, run) for name, alike in groups.items() for run in (alike[:1] if len(groups) > 1 else alike)
    ]
    named = {f"{name}, seed {run.recipe.run.seed}": run for name, run in runs}
    return named if len(named) == len(runs) else {run.shown: run for _, run in runs}


def _time_rows(groups: dict[str, list[StoredRun]]) -> list[list[str]]:
    """Return a table of each group's bottleneck, its mean seconds in each part of a run, and its costs."""
    columns = []
    for runs in groups.values():
        parts = Counter[str]()
        for run in runs:
            parts.update(timeline(run))
        seconds = {"the whole run": parts.total(), **parts}
        columns.append(
            {"bottleneck": bottleneck_of(runs) or "-"}
            | {name: f"{total / len(runs):,.1f} s" for name, total in seconds.items()}
            | {name: value for name, value, _ in costs(runs)}
        )
    names = dict.fromkeys(name for column in columns for name in column)
    return [["", *groups], *([name, *(column.get(name, "-") for column in columns)] for name in names)]


def _curve(group: dict[str, Any], axis: str, metric: str) -> dict[str, Any]:
    points = [
        (point[axis], *(point["figures"][metric][end] for end in ("mean", "low", "high")))
        for point in group["curve"]
        if point[axis] is not None and metric in point["figures"]
    ]
    return charts.banded(group["name"], points)
