"""The content of a comparison's HTML page."""

from collections.abc import Sequence
from typing import Any

from raypipe.commands.compare.comparison import metrics_of
from raypipe.commands.compare.views import AXIS_LABELS, metric_rows, setting_rows
from raypipe.evaluation.metrics import Metric
from raypipe.reporting.viewing import charts
from raypipe.reporting.viewing.answers import side_by_side
from raypipe.reporting.viewing.blocks import charts_block, costs, explorer_block, table_block
from raypipe.reporting.viewing.trees import GROUPS
from raypipe.store.stored import StoredRun

_COMPARED = {
    "reward/mean": "reward",
    "learner/entropy": "entropy",
    "time/step_s": "seconds a step",
    "flow/staleness_mean": "staleness",
}


def comparison_page(comparison: dict[str, Any], locations: Sequence[str], metric: Metric) -> dict[str, Any]:
    """Return the content of a comparison's page.

    `locations` are the compared runs. They are needed again because `comparison` holds no passwords.
    """
    groups, split, stored = comparison["groups"], comparison["split"], map(StoredRun, locations)
    by_name = {run.shown: run for run in stored}
    declared = metrics_of(by_name.values())
    runs = {group["name"]: [by_name[each["dir"]] for each in group["runs"]] for group in groups}
    metrics = {name: [run.metrics() for run in alike] for name, alike in runs.items()}
    firsts = {f"{name}, seed {alike[0].recipe.run.seed}": alike[0] for name, alike in runs.items()}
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
    spent = [{name: value for name, value, _ in costs(each)} for each in metrics.values()]
    cost_rows = [[name, *(each.get(name, "-") for each in spent)] for name in max(spent, key=len)]
    answers = {
        name: run.predictions(split, run.evaluations(split)[-1]["step"]) for name, run in firsts.items()
    }
    tabs = {
        "Learning": [
            charts_block("Against what training spent", curves, "Bands span the seeds."),
            table_block(
                "At the end, with 95% intervals over questions and seeds",
                metric_rows(groups, "figures", declared),
            ),
            table_block(
                f"Paired differences from {groups[0]['name']}",
                metric_rows(groups[1:], "difference", declared),
            ),
            charts_block("In training", training, "Means over the seeds."),
        ],
        "Trees": [explorer_block(firsts, max(1, GROUPS // len(firsts)))],
        "Answers": [side_by_side(answers, next(iter(firsts.values())).task)],
        "Time": [table_block("Means over the seeds", [["", *runs], *cost_rows])],
        "Recipes": [table_block("Keys that differ", setting_rows(groups))],
    }
    about = [f"{len(by_name)} runs", f"on the same {comparison['questions']:,} {split} questions"]
    return {"title": ", ".join(runs), "about": about, "warnings": comparison["warnings"], "tabs": tabs}


def _curve(group: dict[str, Any], axis: str, metric: str) -> dict[str, Any]:
    points = [
        (point[axis], *(point["figures"][metric][end] for end in ("mean", "low", "high")))
        for point in group["curve"]
        if point[axis] is not None and metric in point["figures"]
    ]
    return charts.banded(group["name"], points)
