"""The message printed at the end of a run: what improved, and what to try next."""

import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raypipe.config.recipe import Recipe
from raypipe.evaluation.history import changes, left_out_warning, reported_split
from raypipe.evaluation.metrics import Metric
from raypipe.tasks.families import make_task
from raypipe.util.secrets import redact

_GRPO = "expansion.kind=chains expansion.chains=6 advantage=group"
_MAX_REASONS = 5


def closing_words(summary: dict[str, Any], recipe: Recipe, source: str, overrides: Sequence[str] = ()) -> str:
    """Return the closing message for a run's summary. `source` and `overrides` are as the user gave them."""
    task = make_task(recipe)

    def command(*left_out: str) -> str:
        kept = [redact(each) for each in overrides if not each.startswith(("run.dir=", *left_out))]
        anew = ["run.dir=null"] if recipe.run.dir else []  # Otherwise it would try to resume this run.
        return f"{_program('raypipe')} train {shlex.join([source, *kept, *anew])}"

    steps = "1 step" if summary["steps"] == 1 else f"{summary['steps']} steps"
    lines = [f"Trained {steps} in {summary['seconds'] / 60:.1f} minutes."]
    dropped = Counter(summary["dropped"]).most_common()
    lines += [f"Problems dropped because {reason}: {count}" for reason, count in dropped[:_MAX_REASONS]]
    if others := sum(count for _, count in dropped[_MAX_REASONS:]):
        lines.append(f"Problems dropped for other reasons, which dropped.jsonl gives: {others}")
    lines += [f"Problems skipped because {reason}: {n}" for reason, n in summary.get("skipped", {}).items()]
    if summary["mlflow"].get("is_behind"):
        lines.append(
            "MLflow is out of reach, and lacks some metrics. "
            f"To fill them in, give the same command with run.dir={summary['dir']}"
        )
    if "report_error" in summary:
        lines.append(f"The report could not be made ({summary['report_error']}).")
    split = reported_split(summary["eval"], summary.get("validation", []))
    history = summary["eval" if split == "test" else split]
    lines += _results(split, history, task.metrics) if len(history) > 1 else []
    control = task.with_trees if recipe.expansion.kind == "chains" else _GRPO
    if control.endswith("advantage=tree") and recipe.selection.kind == "beliefs":
        control += " selection.pilot=0"
    uri, folder = summary["mlflow"]["uri"], shlex.quote(summary["dir"])
    curves = (
        uri if uri.startswith("http") else f"{_program('mlflow')} ui --backend-store-uri {shlex.quote(uri)}"
    )
    choice = " task=NAME" if recipe.members else ""
    own_files = f"{task.own_files} data.validation=null" if recipe.data.validation else task.own_files
    lines += [
        f"Trees, predictions and checkpoints are in {summary['dir']}",
        "",
        "Try next:",
        f"  read its rollouts    {_program('raypipe')} view {folder}",
        f"  ask it a question    {_program('raypipe')} ask {folder} '{task.asked_with}'{choice}",
        f"  see the curves       {curves}",
        f"  trees or chains?     {command('expansion')} {control}",
        f"  compare two runs     {_program('raypipe')} compare {folder} OTHER_RUN",
        f"  your own questions   {command()} {own_files}",
    ]
    return "\n".join(lines)


def _program(name: str) -> str:
    """Return a program's name, or its full path if it is not on the PATH, as under `make quickstart`."""
    return name if shutil.which(name) else shlex.quote(str(Path(sys.executable).with_name(name)))


def _results(split: str, history: list[dict[str, Any]], metrics: Sequence[Metric]) -> list[str]:
    """Return lines on what changed from the first evaluation to the last, in all and on each dataset."""
    first, last = history[0], history[-1]
    overall, datasets = changes(first, last, metrics)
    steps = f"from step {first['step']} to step {last['step']}"
    sections = {f"On {overall.n} held-out {split} questions, {steps}:": overall}
    sections |= {f"On the {each.n} of {name}:": each for name, each in datasets.items()}
    lines = []
    for heading, found in sections.items():
        lines.append(heading)
        lines += [f"  {c.metric.label:<12} {c.ends('->')}  {c.verdict()}".rstrip() for c in found.of_metrics]
    return lines + ([f"Warning: {warning}"] if (warning := left_out_warning(first, last)) else [])
