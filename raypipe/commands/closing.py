"""The message printed at the end of a run: what improved, and what to try next."""

import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from raypipe.config.recipe import Recipe
from raypipe.evaluation.metrics import Metric, relevant
from raypipe.tasks.families import make_task

_GRPO = "expansion.kind=chains expansion.chains=6 advantage=group"
_MAX_REASONS = 5


def closing_words(summary: dict[str, Any], recipe: Recipe, source: str) -> str:
    """Return the closing message for a run's summary. `source` names the recipe, as the user gave it."""
    task = make_task(recipe)
    command = f"{_program('raypipe')} train {shlex.quote(source)}"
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
    split, history = ("test", summary["eval"]) if summary["eval"] else ("validation", summary["validation"])
    if len(history) > 1:
        first, last = history[0], history[-1]
        lines.append(
            f"On {last['n']} held-out {split} questions, from step {first['step']} to step {last['step']}:"
        )
        headlines = [metric for metric in relevant(task.metrics, [first, last]) if metric.is_headline]
        lines += [
            _change(each, first, last) for each in headlines if each.name in first and each.name in last
        ]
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
        f"  put it a question    {_program('raypipe')} ask {folder} '{task.asked_with}'{choice}",
        f"  see the curves       {curves}",
        f"  trees or chains?     {command} {control}",
        f"  set two side by side {_program('raypipe')} compare {folder} OTHER_RUN",
        f"  your own questions   {command} {own_files}",
    ]
    return "\n".join(lines)


def _program(name: str) -> str:
    """Return a program's name, or its full path if it is not on the PATH, as under `make quickstart`."""
    return name if shutil.which(name) else shlex.quote(str(Path(sys.executable).with_name(name)))


def _change(metric: Metric, first: dict[str, Any], last: dict[str, Any]) -> str:
    """Return a line with a metric's first and last values, and whether the change is clear."""
    line = f"  {metric.label:<12} {first[metric.name]:.3f} -> {last[metric.name]:.3f}"
    if gain := last.get(f"{metric.name}_gain"):
        verdict = "improved" if gain["low"] > 0 else "got worse" if gain["high"] < 0 else "no clear change"
        line += f"  {verdict}: {gain['mean']:+.3f} (95% interval {gain['low']:+.3f} to {gain['high']:+.3f})"
    return line
