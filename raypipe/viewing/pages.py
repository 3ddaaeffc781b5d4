"""What the page of a run holds, and that of a comparison: tabs of blocks, which page.js draws."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from raypipe.evaluation.comparison import AXES
from raypipe.evaluation.comparison_views import AXIS_LABELS, figure_rows, setting_rows
from raypipe.evaluation.metrics import LABELS
from raypipe.evaluation.tables import write_estimate
from raypipe.method import method_name
from raypipe.runs.guards import ADVICE
from raypipe.runs.labels import settings
from raypipe.runs.stored import StoredRun
from raypipe.viewing import charts
from raypipe.viewing.answers import side_by_side
from raypipe.viewing.trees import GROUPS, explored, sample_groups

Block = dict[str, Any]

_HEADLINES = ("pass_at_1", "em", "f1", "judged")
_COMPARED = {
    "reward/mean": "reward",
    "learner/entropy": "entropy",
    "time/step_s": "seconds a step",
    "flow/staleness_mean": "staleness",
}


def run_page(run: StoredRun, most_groups: int = GROUPS, steps: Sequence[int] = ()) -> dict[str, Any]:
    summary, recipe, metrics = run.summary, run.recipe, run.metrics()
    warnings = [f"Step {each['step']}: {ADVICE[each['sign']]}" for each in summary.get("warnings", [])]
    warnings += [f"Dropped {n}, because {reason}." for reason, n in summary.get("dropped", {}).items()]
    warnings += [f"It failed: {summary['error']}"] if "error" in summary else []
    if summary["status"] == "running":
        warnings.append("This run had not ended. Run `raypipe view` again for later steps.")
    progress = f"{summary['status']} at step {summary['steps']:,} of {recipe.run.steps:,}"
    width = charts.steps_a_point(summary["steps"])
    each_point = f"Each point is the mean of {width} steps." * (width > 1)
    tabs = {
        "Learning": [
            _figures(_gains(run)),
            _charts("On held-out questions", charts.evaluation_charts(run), "Bands are 95% intervals."),
            _charts("In training", charts.training_charts(metrics), each_point),
        ],
        "Trees": [_explorer({"": run}, most_groups, steps)],
        "Before and after": [_before_and_after(run)],
        "Time": [_figures(_costs([metrics])), _charts("By step", charts.time_charts(metrics), each_point)],
        "Recipe": [_table("", [["key", "value"], *([k, str(v)] for k, v in settings(recipe).items())])],
    }
    about = [method_name(recipe), recipe.model.name, f"seed {recipe.run.seed}", progress]
    if summary.get("job") != "train":
        about = [f"an evaluation of {summary.get('model')}", summary["status"]]
    return {"title": recipe.run.name, "about": about, "warnings": warnings, "tabs": tabs}


def comparison_page(comparison: dict[str, Any], locations: Sequence[str], metric: str) -> dict[str, Any]:
    """`locations` are those that were compared: the comparison itself holds no passwords."""
    groups, split, stored = comparison["groups"], comparison["split"], map(StoredRun, locations)
    by_name = {run.shown: run for run in stored}
    runs = {group["name"]: [by_name[each["dir"]] for each in group["runs"]] for group in groups}
    metrics = {name: [run.metrics() for run in alike] for name, alike in runs.items()}
    firsts = {f"{name}, seed {alike[0].recipe.run.seed}": alike[0] for name, alike in runs.items()}
    curves = [
        chart
        for axis in AXES
        for chart in charts.chart(
            LABELS[metric], [_curve(group, axis, metric) for group in groups], AXIS_LABELS.get(axis, axis)
        )
    ]
    training = [
        chart
        for key, title in _COMPARED.items()
        for chart in charts.chart(
            title, [charts.series_of(name, each, key) for name, each in metrics.items()]
        )
    ]
    costs = [{name: value for name, value, _ in _costs(each)} for each in metrics.values()]
    cost_rows = [[name, *(each.get(name, "-") for each in costs)] for name in max(costs, key=len)]
    answers = {
        name: run.predictions(split, run.evaluations(split)[-1]["step"]) for name, run in firsts.items()
    }
    tabs = {
        "Learning": [
            _charts("Against what training spent", curves, "Bands span the seeds."),
            _table("At the end, with 95% intervals over questions and seeds", figure_rows(groups, "figures")),
            _table(f"Paired differences from {groups[0]['name']}", figure_rows(groups[1:], "difference")),
            _charts("In training", training, "Means over the seeds."),
        ],
        "Trees": [_explorer(firsts, max(1, GROUPS // len(firsts)))],
        "Answers": [side_by_side(answers)],
        "Time": [_table("Means over the seeds", [["", *runs], *cost_rows])],
        "Recipes": [_table("Keys that differ", setting_rows(groups))],
    }
    about = [f"{len(by_name)} runs", f"on the same {comparison['questions']:,} {split} questions"]
    return {"title": ", ".join(runs), "about": about, "warnings": comparison["warnings"], "tabs": tabs}


def _charts(title: str, found: list[charts.Chart], note: str) -> Block | None:
    return {"kind": "charts", "title": title, "note": note, "charts": found} if found else None


def _table(title: str, rows: list[list[str]]) -> Block | None:
    return {"kind": "table", "title": title, "rows": rows} if len(rows) > 1 else None


def _figures(figures: list[tuple[str, str, str]]) -> Block | None:
    """Each is a name, a value and a remark."""
    return {"kind": "figures", "figures": figures} if figures else None


def _split(run: StoredRun) -> str:
    return "test" if run.evaluations("test") else "validation"


def _gains(run: StoredRun) -> list[tuple[str, str, str]]:
    history, figures = run.evaluations(_split(run)), []
    for name in _HEADLINES if history else ():
        if name in history[-1]:
            ends = {each["step"]: f"{each[name]:.3f}" for each in (history[0], history[-1]) if name in each}
            gain = history[-1].get(f"{name}_gain")
            remark = write_estimate(name, **gain, sign="+") if gain else f"at step {history[-1]['step']}"
            figures.append((f"{_split(run)} {LABELS[name]}", " → ".join(ends.values()), remark))
    return figures


def _costs(runs: Sequence[charts.Metrics]) -> list[tuple[str, str, str]]:
    if not (lines := [line for metrics in runs for line in metrics.values() if "time/step_s" in line]):
        return []
    seconds, by_role = sum(line["time/step_s"] for line in lines), dict[str, Counter[str]]()
    for line in lines:
        for role, spent in charts.seconds_by_role(line).items():
            by_role.setdefault(role, Counter()).update(spent)
    packed, unshared = (sum(line[f"learner/{name}_tokens"] for line in lines) for name in ("packed", "path"))
    oldest = max(line["flow/staleness_max"] for line in lines)
    starts = [each[0]["time/elapsed_s"] for each in runs if "time/elapsed_s" in each.get(0, {})]
    figures = [("before step 1", f"{fmean(starts):,.0f} s", "start-up and any warm start")] if starts else []
    minutes = seconds / len(runs) / 60
    figures.append(("a step", f"{seconds / len(lines):.1f} s", f"{minutes:,.1f} minutes in steps"))
    for role, total in by_role.items():
        (work, working), *others = total.items()
        remark = ", ".join(f"{value / seconds:.0%} {name}" for name, value in others)
        figures.append((f"{role}: {work}", f"{working / seconds:.0%}", remark))
    return [
        *figures,
        ("staleness", f"{fmean(line['flow/staleness_mean'] for line in lines):.2f}", f"at most {oldest:g}"),
        (
            "tokens saved by sharing",
            f"{1 - packed / unshared:.0%}",
            f"{packed:,.0f} of {unshared:,.0f} computed",
        ),
    ]


def _explorer(runs: dict[str, StoredRun], most: int, steps: Sequence[int] = ()) -> Block | None:
    groups, total = [], 0.0
    for name, run in runs.items():
        groups += explored(run, sample_groups(run, most, steps), name)
        total += sum(line.get("rollout/groups", 0) for line in run.metrics().values())
    return {"kind": "explorer", "groups": groups, "total": total} if groups else None


def _before_and_after(run: StoredRun) -> Block | None:
    split = _split(run)
    steps = [entry["step"] for entry in run.evaluations(split)]
    ends = dict.fromkeys(steps[:1] + steps[-1:])
    return side_by_side({f"step {step}": run.predictions(split, step) for step in ends}) if ends else None


def _curve(group: dict[str, Any], axis: str, metric: str) -> dict[str, Any]:
    points = [
        (point[axis], *(point["figures"][metric][end] for end in ("mean", "low", "high")))
        for point in group["curve"]
        if point[axis] is not None and metric in point["figures"]
    ]
    return charts.banded(group["name"], points)
