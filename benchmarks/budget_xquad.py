"""Trains SmolLM2-135M on XQuAD with chains and with forks by outcome, on the same budget of distinct tokens.

    raypipe data prepare xquad.en.json --out data/xquad
    python benchmarks/budget_xquad.py [--jobs N] [--out FOLDER]

All runs start from one warm start. A run stops after the step that passes the budget, and its weights are
then evaluated on test questions. The same command goes on where it stopped.
"""

import argparse
import itertools
import os
from functools import partial
from pathlib import Path

import numpy as np
from workers import Row, Workers, train_until

from actors.driver.evaluation import run_evaluation
from actors.driver.run import run_recipe
from raypipe.config.loading import load_recipe
from raypipe.evaluation.bootstrap import difference, draw, estimates, on_shared_questions, over_seeds
from raypipe.evaluation.tables import lay_out_table
from raypipe.launch.eval_inputs import EvalRequest
from raypipe.store.stored import StoredRun

BUDGET, QUESTIONS, SEEDS = 10_000, 160, range(3)
ARMS = {"chains": ["expansion={kind: chains, chains: 4}"], "forks": []}
COSTS = ("step", "spent/distinct_tokens", "spent/generated_tokens", "spent/calls_made", "time/elapsed_s")


def work(study: Path, name: str) -> Row:
    """Make the warm start or an arm's run, and return its costs. For `NAME-test`, return NAME's scores."""
    run, start = study / name.removesuffix("-test"), f"{study}/start/checkpoints/step-000000"
    arm, _, seed = run.name.partition("-")
    tracking = f"tracking.uri=sqlite:///{study}/mlflow-{min(os.sched_getaffinity(0))}.db"
    if name != run.name:
        weights = start if arm == "start" else str(run)
        request = EvalRequest(weights, limit=QUESTIONS, out=str(study / name), overrides=[tracking])
        scores = run_evaluation(request, in_process=True)
        return {key: round(scores[key], 3) for key in ("em", "f1", "well_formed")}
    overrides = [f"run.name={arm}", f"run.dir={run}", "eval.splits=[]", "flow.max_staleness=0", tracking]
    if arm == "start":
        run_recipe(load_recipe("xquad-forks", [*overrides, "run.steps=1", *ARMS["chains"]]), in_process=True)
        return dict.fromkeys(COSTS, 0)
    overrides += [f"run.fork={start}", f"run.seed={seed}", "run.steps=1000", "run.keep_checkpoints=1"]
    train_until(load_recipe("xquad-forks", overrides + ARMS[arm]), has_spent_budget)
    line = (stored := StoredRun(str(run))).metrics()[stored.checkpoints()[-1].step]
    return {key: round(line[key]) for key in COSTS}


def has_spent_budget(lines: list[Row]) -> Row | None:
    return lines[-1] if lines and lines[-1].get("spent/distinct_tokens", 0) >= BUDGET else None


def differences(study: Path) -> str:
    """Return the paired difference in exact match between each two arms, and of each from the start."""
    names = {"start": ["start"]} | {arm: [f"{arm}-{seed}" for seed in SEEDS] for arm in ARMS}
    runs = [StoredRun(f"{study}/{name}-test") for each in names.values() for name in each]
    answers = [run.predictions("test", run.evaluations("test")[-1]["step"]) for run in runs]
    rng = np.random.default_rng(0)
    draws = iter(draw(on_shared_questions(answers), rng))
    means = {arm: over_seeds([next(draws) for _ in each], rng) for arm, each in names.items()}
    pairs = itertools.combinations(means, 2)
    return "\n".join(f"{b} - {a}: {estimates(difference(means[a], means[b]))['em']}" for a, b in pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, with a core and 10 GB each")
    parser.add_argument("--out", type=Path, default=Path("runs/budget-xquad"))
    given = parser.parse_args()
    (study := given.out.absolute()).mkdir(parents=True, exist_ok=True)
    workers = Workers(partial(work, study), study / "results.jsonl", given.jobs, is_large=True)
    names = ["start", *(f"{arm}-{seed}" for seed in SEEDS for arm in ARMS)]
    tests = [f"{name}-test" for name in names]
    workers.results(names[:1])
    rows = [
        costs | scores for costs, scores in zip(workers.results(names), workers.results(tests), strict=True)
    ]
    cells = [[name, *map(str, row.values())] for name, row in zip(names, rows, strict=True)]
    print(lay_out_table([["", *rows[0]], *cells]))
    print(differences(study))
