"""How many distinct tokens and tool calls each way of sampling needs, to reach a held-out reward of 0.8.

    python benchmarks/budget.py [--quick] [--json] [--jobs N] [--out FOLDER]

Every run is a whole training job on the task of laboratory.py. Each arm is tuned in the same way, on the
validation problems and on seeds of their own, and gets one setting for all three placings of the decisive
turns. The results are over ten other seeds, on the test problems. Each run is recorded as it ends, so the
same command goes on where it stopped. After a change to the code, give another FOLDER.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from laboratory import PLACINGS, PROBLEMS, pretrain
from workers import Row, Workers, train_until

from raypipe.config.loading import make_recipe
from raypipe.evaluation.tables import lay_out_table

TARGET, QUICK_TARGET = 0.8, 0.5
MAX_CALLS = 80_000  # A run that has not reached the target by then counts as this many calls and tokens.
TOKENS, CALLS = "distinct_tokens", "calls_made"
TUNING_SEEDS, RESULT_SEEDS = (100, 101, 102), range(10)
RATES = (1e-3, 2e-3)

CHAINS = [f"expansion.kind=chains expansion.chains={n}" for n in (2, 4, 8)]
FORKS = [f"expansion.kind=outcome expansion.budget={n}" for n in (6, 12, "12 expansion.refinements=3")]
BELIEFS = "selection.kind=beliefs selection.pilot="
ARMS = {
    "chains": CHAINS,
    "Tree-GRPO": [f"expansion.kind=random expansion.trees={n} advantage=tree+group" for n in (1, 2, 4)],
    "forks": FORKS,
    "forks with choice": [f"{each} {BELIEFS}0" for each in FORKS],
    "chains with choice": [f"{CHAINS[1]} {BELIEFS}0", f"{CHAINS[1]} {BELIEFS}2", f"{CHAINS[2]} {BELIEFS}2"],
}
OURS = ("forks", "forks with choice", "chains with choice")
RECIPE = {
    "run": {"steps": 100_000, "checkpoint_every": 100_000},
    "model": {"precision": "fp32", "device": "cpu"},
    "env": {"kind": "doors"},
    "advantage": "group",
    "flow": {"groups_per_step": 8, "max_staleness": 0},
    "learner": {"micro_batch_tokens": 512},
    "eval": {"every": 4, "concurrency": PROBLEMS},
    "tracking": {"traces": 0},
}


class Setting(NamedTuple):
    keys: str
    lr: float

    def runs(self, placings: Sequence[str], seeds: Sequence[int]) -> list[str]:
        """Return the names of its runs, which are their overrides."""
        cases = itertools.product(placings, seeds)
        return [
            f"{self.keys} learner.lr={self.lr:.3g} env.placing={at} run.seed={seed}" for at, seed in cases
        ]


def train(study: Path, target: float, overrides: str) -> Row:
    """Train until the held-out reward reaches the target, and return what that cost."""
    split = "validation" if int(overrides.rpartition("=")[2]) in TUNING_SEEDS else "test"
    with tempfile.TemporaryDirectory() as folder:
        own = [f"run.dir={folder}/run", f"model.name={study}/model", f"eval.splits=[{split}]"]
        own += [f"tracking.uri=sqlite:///{study}/mlflow-{min(os.sched_getaffinity(0))}.db"]
        recipe = make_recipe(RECIPE, overrides.split() + own, "The laboratory's recipe")
        return train_until(recipe, partial(cost_to_reach, f"{split}/reward", target))


def cost_to_reach(metric: str, target: float, lines: list[Row]) -> Row | None:
    """Return the costs at which a metric reached the target, between two evaluations, if it has."""
    names = {TOKENS: f"spent/{TOKENS}", CALLS: f"spent/{CALLS}", "steps": "step"}
    for before, after in itertools.pairwise(line for line in lines if metric in line):
        if after[metric] >= target:
            share = (target - before[metric]) / (after[metric] - before[metric])
            return {
                name: round(before[key] + share * (after[key] - before[key])) for name, key in names.items()
            }
        if after[names[CALLS]] >= MAX_CALLS:
            return {TOKENS: MAX_CALLS, CALLS: MAX_CALLS, "steps": after["step"], "missed": 1}
    return None


def rank(
    workers: Workers, settings: list[Setting], placings: Sequence[str], seeds: Sequence[int]
) -> dict[Setting, float]:
    """Return each setting's geometric mean of distinct tokens, with the cheapest first."""
    runs = {each: each.runs(placings, seeds) for each in settings}
    workers.results(itertools.chain(*runs.values()))
    means = {each: geometric_mean(row[TOKENS] for row in workers.results(runs[each])) for each in settings}
    return dict(sorted(means.items(), key=lambda item: item[1]))


def tune(workers: Workers, variants: list[str]) -> tuple[Setting, float]:
    """Try each variant at each rate on one seed. The best two, and a rate beyond the best's, get two more."""
    grid = list(itertools.starmap(Setting, itertools.product(variants, RATES)))
    best, second, *_ = rank(workers, grid, list(PLACINGS), TUNING_SEEDS[:1])
    beyond = best._replace(lr=best.lr * 1.5 if best.lr == max(RATES) else best.lr / 1.5)
    return next(iter(rank(workers, [best, second, beyond], list(PLACINGS), TUNING_SEEDS[1:]).items()))


def check_group_size(workers: Workers) -> Row:
    """Return the steps and the tokens that two chains and eight need, each at its better rate."""
    found = {}
    for keys in (CHAINS[0], CHAINS[-1]):
        best, _ = rank(workers, [Setting(keys, lr) for lr in RATES], ["spread"], TUNING_SEEDS)
        rows = workers.results(best.runs(["spread"], TUNING_SEEDS))
        found[keys] = {name: round(geometric_mean(row[name] for row in rows)) for name in ("steps", TOKENS)}
    return found


def measure(
    workers: Workers, settings: dict[str, Setting], placings: Sequence[str], seeds: Sequence[int], best: str
) -> Row:
    """Return each arm's geometric mean costs, and ratios between arms, with intervals over the seeds."""
    rows = {
        arm: {at: workers.results(each.runs([at], seeds)) for at in placings}
        for arm, each in settings.items()
    }
    pairs = [("chains", arm) for arm in settings if arm != "chains"]
    pairs += [("chains with choice", "forks with choice")] if "chains with choice" in settings else []
    rng, costs, ratios = np.random.default_rng(0), {}, {}
    for cost in (TOKENS, CALLS):
        logs = {arm: draw_means(each, cost, rng) for arm, each in rows.items()}
        costs[cost] = {arm: {at: estimate(x) for at, x in each.items()} for arm, each in logs.items()}
        ratios[cost] = {
            f"{a} / {b}": {at: estimate(logs[a][at] - logs[b][at]) for at in logs[a]} for a, b in pairs
        }
    headline = ratios[TOKENS][f"chains / {best}"]["all"]
    return {
        "costs": costs,
        "ratios": ratios,
        "missed": {
            arm: sum("missed" in row for row in itertools.chain(*each.values())) for arm, each in rows.items()
        },
        "settings": {arm: each._asdict() for arm, each in settings.items()},
        "best": best,
        "ratio": headline["mean"],
        "interval": [headline["low"], headline["high"]],
    }


def draw_means(rows: dict[str, list[Row]], cost: str, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the mean log cost for each placing and over all of them, followed by its bootstrap draws."""
    logs = np.log([[row[cost] for row in each] for each in rows.values()])
    seeds = logs.shape[1]
    # A seed also decides the order of the problems, so it is drawn for all the placings together.
    means = logs[:, np.vstack([range(seeds), rng.integers(seeds, size=(10_000, seeds))])].mean(axis=2)
    return dict(zip(rows, means, strict=True)) | {"all": means.mean(axis=0)}


def estimate(logs: np.ndarray) -> dict[str, float]:
    values = np.exp([logs[0], *np.percentile(logs[1:], [2.5, 97.5])]).tolist()
    return dict(zip(("mean", "low", "high"), values, strict=True))


def whole_study(workers: Workers) -> Row:
    check, tuned = check_group_size(workers), {}
    for arm, variants in ARMS.items():  # An arm at a time, so that a study which is cut short has whole arms.
        setting, _ = tuned[arm] = tune(workers, variants)
        workers.results(setting.runs(list(PLACINGS), RESULT_SEEDS))
    best = min(OURS, key=lambda arm: tuned[arm][1])  # The tuning seeds choose it, and not the results.
    result = measure(
        workers, {arm: each for arm, (each, _) in tuned.items()}, list(PLACINGS), RESULT_SEEDS, best
    )
    return result | {
        "tuning": {arm: round(cost) for arm, (_, cost) in tuned.items()},
        "group_size_check": check,
    }


def quick_study(workers: Workers) -> Row:
    """Two untuned arms on two seeds, to a lower target. It shows only that the parts work."""
    settings = {"chains": Setting(CHAINS[2], RATES[1]), "forks": Setting(FORKS[0], RATES[1])}
    return measure(workers, settings, ["late"], TUNING_SEEDS[:2], "forks")


def tables(result: Row) -> str:
    parts = []
    for key, digits in {"costs": 0, "ratios": 2}.items():
        form = "{mean:,.{0}f} ({low:,.{0}f} to {high:,.{0}f})"
        for cost, table in result[key].items():
            rows = [
                [name, *(form.format(digits, **each) for each in row.values())] for name, row in table.items()
            ]
            parts.append(lay_out_table([[cost.replace("_", " "), *next(iter(table.values()))], *rows]))
    rest = {key: value for key, value in result.items() if key not in ("costs", "ratios")}
    return "\n\n".join([*parts, json.dumps(rest, indent=2)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help=quick_study.__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, with a core each")
    parser.add_argument("--out", type=Path, default=Path("runs/budget"))
    given = parser.parse_args()
    study, target = given.out.absolute(), QUICK_TARGET if given.quick else TARGET
    if not (study / "model/model.safetensors").exists():
        pretrain(study / "model")
    workers = Workers(partial(train, study, target), study / f"costs-to-{target}.jsonl", given.jobs)
    result = (quick_study if given.quick else whole_study)(workers)
    print(json.dumps(result) if given.json else tables(result))
