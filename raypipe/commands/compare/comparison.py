"""Groups runs that differ only in seed, and compares each group with the first on the same questions."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np

from raypipe.commands.compare.reversals import reversals
from raypipe.config.recipe import Recipe
from raypipe.evaluation.bootstrap import (
    Draws,
    by_question,
    difference,
    draw,
    estimates,
    on_shared_questions,
    over_seeds,
)
from raypipe.evaluation.metrics import ACCURACY, ANSWER_METRICS, REWARD, Metric, merge_metrics
from raypipe.evaluation.predictions import Prediction
from raypipe.reporting.labels import method_name, settings
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError

AXES = {
    "step": "step",
    "generated_tokens": "spent/generated_tokens",
    "tool_calls": "spent/tool_calls",
    "distinct_tokens": "spent/distinct_tokens",
    "calls_made": "spent/calls_made",
    "seconds": "time/elapsed_s",
}
_INPUTS = {
    "train": "training questions",
    "validation": "validation questions",
    "test": "test questions",
    "index": "index (its passages or its encoder)",
    "judge": "judge",
}


def open_runs(locations: Sequence[str]) -> list[StoredRun]:
    """Open each of the runs to compare, once."""
    runs = list({run.folder.location: run for run in map(StoredRun, locations)}.values())
    if len(runs) < 2:
        raise InputError("Name at least two different runs.")
    return runs


def compare_runs(locations: Sequence[str], split: str | None = None) -> dict[str, Any]:
    """Open the runs in these directories, and compare them as `compare_stored` does."""
    return compare_stored(open_runs(locations), split)


def compare_stored(runs: list[StoredRun], split: str | None = None) -> dict[str, Any]:
    """Compare runs on their last evaluations, and return the result as JSON values.

    Unless `split` is given, use the test split if every run has been evaluated on it, or else validation.
    """
    split = _choose_split(runs, split)
    whole = [run.predictions(split, _last_step(run, split)) for run in runs]
    shared = on_shared_questions(whole)
    if len(shared[0]) < 2:
        raise InputError(
            f"These runs have under two {split} questions in common. Put them to the same ones with "
            "`raypipe eval RUN --data FILE`, and compare what that writes."
        )
    rng = np.random.default_rng(0)
    draws = dict(zip(runs, draw(shared, rng), strict=True))
    groups = _group(runs, split)
    means = [over_seeds([draws[run] for run in group], rng) for group in groups]
    keys, coverage = _differing_keys(groups), _coverage(runs, whole, shared)
    named = dict(zip(_names(groups), groups, strict=True))
    answers = {name: [shared[runs.index(run)] for run in group] for name, group in named.items()}
    return {
        "split": split,
        "questions": len(shared[0]),
        "coverage": coverage,
        "axes": ["step", *_budget_axes(runs), "seconds"],
        "groups": [
            {
                "name": name,
                "method": method_name(group[0].recipe),
                "step": max(_last_step(run, split) for run in group),
                "settings": {key: settings(group[0].recipe).get(key) for key in keys},
                "runs": [_describe(run, split, draws[run]) for run in group],
                "figures": _estimates(mean),
                "difference": None if mean is means[0] else _estimates(difference(means[0], mean)),
                "curve": _curve(group, split),
            }
            for (name, group), mean in zip(named.items(), means, strict=True)
        ],
        "warnings": [
            *reversals(answers, means, metrics_of(runs)),
            *_warnings(runs, groups, split, max(map(len, whole)) - len(shared[0]), coverage["unrewarded"]),
        ],
    }


def metrics_of(runs: Iterable[StoredRun]) -> list[Metric]:
    """Return the metrics that the runs' tasks declare."""
    return merge_metrics(run.task.metrics for run in runs)


def _choose_split(runs: list[StoredRun], wanted: str | None) -> str:
    splits = [wanted] if wanted else ["test", "validation"]
    for split in splits:
        if all(run.evaluations(split) for run in runs):
            return split
    lacking = next(run for run in runs if not run.evaluations(splits[0]))
    raise InputError(f"{lacking.shown} has no evaluation on the {splits[0]} split. Try `raypipe eval` on it.")


def _coverage(
    runs: list[StoredRun], whole: list[list[Prediction]], shared: list[list[Prediction]]
) -> dict[str, Any]:
    """Count the questions that any run was asked, the shared ones with no reward, and what each run lacks."""
    results = [by_question(each) for each in whole]
    asked = len({key for each in results for key in each})
    return {
        "asked": asked,
        "unrewarded": sum(any(each.reward_error for each in row) for row in zip(*shared, strict=True)),
        "runs": {
            run.shown: {
                "no_result": asked - sum(map(bool, own.values())),
                "no_reward": sum(bool(each.reward_error) for each in kept),
            }
            for run, own, kept in zip(runs, results, shared, strict=True)
        },
    }


def _budget_axes(runs: list[StoredRun]) -> tuple[str, str]:
    """Return the counters that measure cost. A run that was begun by the first release has only two."""
    lines = [line for run in runs for line in run.metrics().values() if AXES["generated_tokens"] in line]
    is_counted = all(AXES["distinct_tokens"] in line for line in lines)
    return ("distinct_tokens", "calls_made") if is_counted else ("generated_tokens", "tool_calls")


def _last_step(run: StoredRun, split: str) -> int:
    return run.evaluations(split)[-1]["step"]


def _group(runs: list[StoredRun], split: str) -> list[list[StoredRun]]:
    """Group the runs that have the same settings, job and inputs, even if they ended on different steps.

    The step parts them if it is 0, or if one seed is there at two steps, as when checkpoints are compared.
    """
    kinds = {
        run: json.dumps([settings(run.recipe), *map(run.summary.get, ("job", "inputs"))], sort_keys=True)
        for run in runs
    }
    trained: dict[tuple[str, int], set[int]] = defaultdict(set)
    for run in runs:
        trained[kinds[run], run.recipe.run.seed] |= {_last_step(run, split)} - {0}
    parted = {kind for (kind, _), steps in trained.items() if len(steps) > 1}
    groups = defaultdict(list)
    for run in runs:
        step = _last_step(run, split)
        groups[kinds[run], step if kinds[run] in parted or not step else None].append(run)
    return list(groups.values())


def _names(groups: list[list[StoredRun]]) -> list[str]:
    names = [group[0].recipe.run.name for group in groups]
    return [name if names.count(name) == 1 else f"{name} #{place}" for place, name in enumerate(names, 1)]


def _differing_keys(groups: list[list[StoredRun]]) -> list[str]:
    values = [settings(group[0].recipe) for group in groups]
    keys = dict.fromkeys(key for each in values for key in each)
    return [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]


def _describe(run: StoredRun, split: str, draws: Draws) -> dict[str, Any]:
    about = {"dir": run.shown, "seed": run.recipe.run.seed, "step": _last_step(run, split)}
    return about | {name: float(values[0]) for name, values in draws.items()}


def _estimates(draws: Draws) -> dict[str, dict[str, float]]:
    return {name: asdict(estimate) for name, estimate in estimates(draws).items()}


def _curve(group: list[StoredRun], split: str) -> list[dict[str, Any]]:
    """Return a point per evaluation: training's cost so far, and each metric's mean and range over seeds.

    Every point has every seed. The last is of each run's last evaluation, at whichever step that was.
    """
    names = [each.name for each in (*metrics_of(group), ACCURACY)]
    by_step, last = defaultdict(list), []
    for run in group:
        metrics = run.metrics()
        *earlier, final = [(metrics.get(entry["step"], {}), entry) for entry in run.evaluations(split)]
        last.append(final)
        for line, entry in earlier:
            by_step[entry["step"]].append((line, entry))
    curve = []
    for points in [*(each for _, each in sorted(by_step.items()) if len(each) == len(group)), last]:
        spent = {axis: [line[name] for line, _ in points if name in line] for axis, name in AXES.items()}
        scores = {
            name: [entry[name] for _, entry in points] for name in names if all(name in e for _, e in points)
        }
        curve.append(
            {axis: fmean(values) if values else None for axis, values in spent.items()}
            | {
                "figures": {
                    name: {"mean": fmean(v), "low": min(v), "high": max(v)} for name, v in scores.items()
                }
            }
        )
    return curve


def _reward_settings(recipe: Recipe) -> str:
    """Return what decides the metric `reward`. In a mix, that is each task's reward and weight."""
    members = {name: [recipe.weights[name], _reward_settings(each)] for name, each in recipe.members.items()}
    return json.dumps(members) if members else recipe.reward.model_dump_json(exclude={"device"})


def _warnings(
    runs: list[StoredRun], groups: list[list[StoredRun]], split: str, left_out: int, unrewarded: int
) -> list[str]:
    """Return the reasons why the comparison may mislead."""
    warnings = []
    for name, words in _INPUTS.items():
        found = {run.shown: run.summary.get("inputs", {}).get(name) for run in runs}
        # Skip a missing input, as an `eval` run has no training questions. A missing judge does count as a
        # difference, since it changes what precision means.
        known = {shown: identity for shown, identity in found.items() if identity or name == "judge"}
        if len(set(known.values())) > 1:
            first, *_ = known
            other = next(shown for shown in known if known[shown] != known[first])
            warnings.append(f"The runs differ in their {words}: {first} and {other}, for one.")
    rules = {run.recipe.matching: run.shown for run in runs if ANSWER_METRICS[0] in run.task.metrics}
    if len(rules) > 1:
        examples = " and ".join(f"{shown} by matching={rule}" for rule, shown in rules.items())
        warnings.append(
            f"The runs were scored by different rules: {examples}. "
            "Score their predictions by one rule with `raypipe score`."
        )
    rewarded = {
        _reward_settings(run.recipe): run.shown for run in runs if REWARD.name in run.evaluations(split)[-1]
    }
    if len(rewarded) > 1:
        warnings.append(
            f"The runs report different rewards: {' and '.join(list(rewarded.values())[:2])}, for one."
        )
    if left_out:
        warnings.append(
            f"Up to {left_out} questions of a run are left out, since another has no result for them."
        )
    if unrewarded:
        warnings.append(
            f"Every run's mean reward leaves out {unrewarded} of the questions, whose reward failed in one."
        )
    warnings += [
        f"In {run.shown}: {each}" for run in runs for each in run.summary.get("endpoint_warnings", [])
    ]
    warnings += [
        f"{run.shown} is {run.summary.get('status')}, so its last evaluation may not be its final one."
        for run in runs
        if run.summary.get("status") != "finished"
    ]
    warnings += [
        f"The runs of {name} ended on different steps, from {min(steps)} to {max(steps)}. "
        "Each counts at its last evaluation."
        for name, group in zip(_names(groups), groups, strict=True)
        if len(steps := {_last_step(run, split) for run in group}) > 1
    ]
    if any(len({run.recipe.run.seed for run in group}) < 3 for group in groups):
        warnings.append(
            "With fewer than three seeds of a recipe, the intervals miss most of the variation between runs."
        )
    return warnings
