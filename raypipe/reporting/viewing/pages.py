"""The content of a run's HTML report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from raypipe.reporting.collapse import ADVICE
from raypipe.reporting.labels import method_name, settings
from raypipe.reporting.viewing import charts
from raypipe.reporting.viewing.blocks import charts_block, explorer_block, table_block
from raypipe.reporting.viewing.results import Results
from raypipe.reporting.viewing.spending import time_blocks
from raypipe.reporting.viewing.trees import GROUPS
from raypipe.store.stored import StoredRun


def run_page(run: StoredRun, most_groups: int = GROUPS, steps: Sequence[int] = ()) -> dict[str, Any]:
    """Return the content of a run's report. If `steps` are given, the explorer shows only those."""
    summary, recipe, metrics = run.summary, run.recipe, run.metrics()
    results = Results(run) if run.evaluations("test") or run.evaluations("validation") else None
    progress = f"{summary['status']} at step {summary['steps']:,} of {recipe.run.steps:,}"
    width = charts.steps_a_point(summary["steps"])
    redone = [_discarded(each) for each in summary.get("rollbacks", [])]
    notes = [f"Each point is the mean of {width} steps."] if width > 1 else []
    note = " ".join(notes + (["Shaded steps were rolled back."] if redone else []))
    bands = "Bands are 95% intervals. Each point is on the questions that have a result there."
    tabs = {
        "Learning": [
            results and results.headlines(),
            results and results.datasets(),
            charts_block("On held-out questions", charts.evaluation_charts(run), bands),
            charts_block("In training", charts.training_charts(metrics), note, redone),
        ],
        "Trees": [explorer_block({"": run}, most_groups, steps)],
        "Before and after": [results and results.answers()],
        "Time": [*time_blocks(run), charts_block("By step", charts.time_charts(metrics), note, redone)],
        "Recipe": [table_block("", [["key", "value"], *([k, str(v)] for k, v in settings(recipe).items())])],
    }
    about = [method_name(recipe), recipe.model.name, f"seed {recipe.run.seed}", progress]
    if summary.get("job") != "train":
        about = [f"an evaluation of {summary.get('model')}", summary["status"]]
    return {"title": recipe.run.name, "about": about, "warnings": _warnings(run, results), "tabs": tabs}


def _warnings(run: StoredRun, results: Results | None) -> list[str]:
    """Return the warnings, with the gravest first, since the page folds the rest away."""
    summary = run.summary
    warnings = [f"It failed: {summary['error']}"] if "error" in summary else []
    warnings += results.warnings() if results else []
    if summary["status"] == "running":
        warnings.append("This run had not ended. Run `raypipe view` again for later steps.")
    warnings += [*summary.get("endpoint_warnings", []), *run.warnings]
    signs = defaultdict(list)
    for each in summary.get("warnings", []):
        signs[each["sign"]].append(str(each["step"]))
    warnings += [f"Step{'s' if at[1:] else ''} {', '.join(at)}: {ADVICE[sign]}" for sign, at in signs.items()]
    for each in summary.get("rollbacks", []):
        first, last = _discarded(each)
        lost = f"Step {last} was" if first == last else f"Steps {first} to {last} were"
        warnings.append(f"{lost} rolled back, because {each['cause']}.")
    return warnings + [f"Dropped {n}, because {reason}." for reason, n in summary.get("dropped", {}).items()]


def _discarded(rollback: dict[str, Any]) -> tuple[int, int]:
    """Return the first and last steps that a rollback discarded."""
    return 0 if rollback["to"] is None else rollback["to"] + 1, rollback["from"]
