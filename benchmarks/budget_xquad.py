"""Trains SmolLM2-135M on XQuAD with chains and with forks by outcome, on the same budget of distinct tokens.

    raypipe data prepare xquad.en.json --out data/xquad
    python benchmarks/budget_xquad.py [--jobs N] [--out FOLDER]

All runs start from one warm start. A run stops after the step that passes the budget, and its weights are
then evaluated on test questions. The same command goes on where it stopped.
"""

import argparse
import os
from functools import partial
from pathlib import Path

from study import compare
from workers import Row, Workers, train_until

from actors.driver.evaluation import run_evaluation
from actors.driver.run import run_recipe
from raypipe.config.loading import load_recipe
from raypipe.evaluation.tables import lay_out_table
from raypipe.launch.eval_inputs import EvalRequest
from raypipe.store.stored import StoredRun

BUDGET, QUESTIONS, SEEDS = 10_000, 160, range(3)
ARMS = {"chains": ["expansion={kind: chains, chains: 4}", "selection.kind=all"], "forks": []}
COSTS = ("step", "spent/distinct_tokens", "spent/generated_tokens", "spent/calls_made", "time/elapsed_s")


def train_and_evaluate(study: Path, name: str) -> Row:
    """Make the warm start or an arm's run, as `name` says. Return its test scores and its costs."""
    arm, _, seed = name.partition("-")
    folder, start = study / name, f"{study}/start/checkpoints/step-000000"
    tracking = f"tracking.uri=sqlite:///{study}/mlflow-{min(os.sched_getaffinity(0))}.db"
    overrides = [f"run.name={arm}", f"run.dir={folder}", "eval.splits=[]", "flow.max_staleness=0", tracking]
    if arm == "start":
        run_recipe(load_recipe("xquad-forks", [*overrides, "run.steps=1", *ARMS["chains"]]), in_process=True)
        weights, costs = start, dict.fromkeys(COSTS, 0)
    else:
        overrides += [f"run.fork={start}", f"run.seed={seed}", "run.steps=1000", "run.keep_checkpoints=1"]
        train_until(load_recipe("xquad-forks", overrides + ARMS[arm]), has_spent_budget)
        run = StoredRun(str(folder))
        weights, line = str(folder), run.metrics()[run.checkpoints()[-1].step]
        costs = {key: round(line[key]) for key in COSTS}
    request = EvalRequest(weights, limit=QUESTIONS, out=f"{folder}-test", overrides=[tracking])
    scores = run_evaluation(request, in_process=True)
    return {key: round(scores[key], 3) for key in ("em", "f1", "well_formed")} | costs


def has_spent_budget(lines: list[Row]) -> Row | None:
    return lines[-1] if lines and lines[-1].get("spent/distinct_tokens", 0) >= BUDGET else None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, with a core and 8 GB each")
    parser.add_argument("--out", type=Path, default=Path("runs/budget-xquad"))
    given = parser.parse_args()
    (study := given.out.absolute()).mkdir(parents=True, exist_ok=True)
    workers = Workers(partial(train_and_evaluate, study), study / "results.jsonl", given.jobs)
    names = [f"{arm}-{seed}" for seed in SEEDS for arm in ARMS]
    rows = dict(zip(["start", *names], workers.results(["start"]) + workers.results(names), strict=True))
    print(
        lay_out_table(
            [["", *rows["start"]], *([name, *map(str, row.values())] for name, row in rows.items())]
        )
    )
    print(compare([study / f"{name}-test" for name in ["start", *names]], study))
    print(compare([study / f"{name}-test" for name in names], study))
