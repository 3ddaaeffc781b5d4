"""How many distinct tokens and tool calls each way of sampling needs, to reach a held-out reward of 0.8.

    python benchmarks/budget.py [--quick] [--json] [--jobs N] [--out FOLDER]

Every run is a whole training job on the task of laboratory.py. Each arm is tuned in the same way, on the
validation problems and on seeds of its own, and gets one setting for all three placings of the decisive turns.
The results are over ten other seeds, on the test problems. Each run is recorded as it ends, so the same
command goes on where it stopped.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import laboratory
import numpy as np

from actors.driver.run import run_recipe
from raypipe.config.loading import make_recipe
from raypipe.evaluation.tables import lay_out_table

TARGET = 0.8
MAX_CALLS = 80_000  # A run that has not reached the target by then counts as this many calls and tokens.
COSTS = ("distinct_tokens", "calls_made")
GROUPS_PER_EVALUATION = 32
TUNING_SEEDS, RESULT_SEEDS = (100, 101, 102), range(10)
SCHEDULES = ((8, 1e-3), (8, 2e-3), (4, 1.4e-3))  # groups in a step, and the learning rate

CHAINS = [f"expansion.kind=chains expansion.chains={n}" for n in (2, 4, 8)]
FORKS = [f"expansion.kind=outcome expansion.{each}" for each in ("budget=6", "budget=12", "refinements=3")]
ARMS = {
    "chains": CHAINS,
    "forks": FORKS,
    "forks with choice": [f"{each} selection.kind=beliefs selection.pilot=0" for each in FORKS],
    "chains with choice": [f"{each} selection.kind=beliefs" for each in CHAINS],
    "Tree-GRPO": [f"expansion.kind=random expansion.trees={n} advantage=tree+group" for n in (1, 2, 4)],
}
OURS = ("forks", "forks with choice", "chains with choice")
RECIPE = {
    "run": {"steps": 100_000, "checkpoint_every": 100_000},
    "model": {"precision": "fp32", "device": "cpu"},
    "env": {"kind": "doors"},
    "advantage": "group",
    "flow": {"max_staleness": 0},
    "learner": {"micro_batch_tokens": 512},
    "eval": {"concurrency": laboratory.PROBLEMS},
    "tracking": {"traces": 0},
}


@dataclass(frozen=True)
class Setting:
    keys: str
    groups: int
    lr: float


@dataclass(frozen=True)
class Run:
    setting: Setting
    placing: str
    seed: int
    target: float = TARGET

    @property
    def name(self) -> str:
        setting = self.setting
        return f"{setting.keys} groups={setting.groups} lr={setting.lr:.3g} {self.placing} {self.seed} {self.target}"


Costs = dict[str, float]


def start_worker(cores: "multiprocessing.Queue[int]") -> None:
    """Give a worker process one core, and silence its runs' displays."""
    os.sched_setaffinity(0, {cores.get()})
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def train(run: Run, model: Path) -> Costs:
    """Train until the held-out reward reaches the target, and return what that cost."""
    setting, split = run.setting, "validation" if run.seed in TUNING_SEEDS else "test"
    with tempfile.TemporaryDirectory() as folder:
        overrides = [
            *setting.keys.split(),
            f"flow.groups_per_step={setting.groups}",
            f"learner.lr={setting.lr}",
        ]
        overrides += [f"eval.every={GROUPS_PER_EVALUATION // setting.groups}", f"eval.splits=[{split}]"]
        overrides += [f"env.placing={run.placing}", f"run.seed={run.seed}", f"model.name={model}"]
        overrides += [
            f"run.dir={folder}/run",
            f"tracking.uri=sqlite:///{model.parent}/mlflow-{min(os.sched_getaffinity(0))}.db",
        ]
        found: Costs = {}
        has_ended = threading.Event()

        def watch() -> None:
            while not has_ended.wait(0.25):
                if costs := cost_to_target(Path(folder, "run/metrics.jsonl"), split, run.target):
                    found.update(costs)
                    return signal.raise_signal(signal.SIGTERM)

        threading.Thread(target=watch).start()
        try:
            run_recipe(make_recipe(RECIPE, overrides, "The laboratory's recipe"), in_process=True)
        except KeyboardInterrupt:
            if not found:
                raise
        finally:
            has_ended.set()
        return found


def cost_to_target(metrics: Path, split: str, target: float) -> Costs | None:
    """Return the costs at which the reward reached the target, between two evaluations, or None if it has not."""
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    evaluated = [json.loads(line) for line in lines if f'"{split}/reward"' in line]
    for before, after in itertools.pairwise(evaluated):
        low, high = before[f"{split}/reward"], after[f"{split}/reward"]
        if high >= target:
            share = (target - low) / (high - low)
            names = {name: f"spent/{name}" for name in COSTS} | {"steps": "step"}
            return {
                name: round(before[key] + share * (after[key] - before[key])) for name, key in names.items()
            }
        if after["spent/calls_made"] >= MAX_CALLS:
            return dict.fromkeys(COSTS, MAX_CALLS) | {"steps": after["step"], "missed": 1}
    return None


class Study:
    """Trains runs in worker processes, and keeps each one's costs in a file."""

    def __init__(self, folder: Path, jobs: int) -> None:
        self._model, self._file = folder / "model", folder / "runs.jsonl"
        if not (self._model / "model.safetensors").exists():
            laboratory.pretrain(self._model)
        self._file.touch()
        self._known = {row.pop("run"): row for row in map(json.loads, self._file.read_text().splitlines())}
        context = multiprocessing.get_context("spawn")
        cores = context.Queue()
        for core in itertools.islice(itertools.cycle(os.sched_getaffinity(0)), jobs):
            cores.put(core)
        self._pool = ProcessPoolExecutor(jobs, context, start_worker, (cores,))

    def costs(self, runs: Iterable[Run]) -> list[Costs]:
        runs = list(runs)
        new = {
            run.name: self._pool.submit(train, run, self._model)
            for run in runs
            if run.name not in self._known
        }
        for name, future in new.items():
            self._known[name] = future.result()
            with self._file.open("a") as file:
                print(json.dumps({"run": name} | self._known[name]), file=file)
            print(name, self._known[name], file=sys.stderr)
        return [self._known[run.name] for run in runs]

    def ranked(
        self, settings: list[Setting], placings: Iterable[str], seeds: Iterable[int]
    ) -> dict[Setting, float]:
        """Return each setting's geometric mean of distinct tokens, with the cheapest first."""
        cases = list(itertools.product(placings, seeds))
        costs = iter(self.costs(Run(setting, *case) for setting in settings for case in cases))
        means = {each: geometric_mean(next(costs)[COSTS[0]] for _ in cases) for each in settings}
        return dict(sorted(means.items(), key=lambda item: item[1]))

    def tune(self, variants: list[str]) -> tuple[Setting, float]:
        """Try each variant with each schedule on one seed. Then try the best two, and two more rates, on two more."""
        grid = [Setting(keys, *schedule) for keys in variants for schedule in SCHEDULES]
        best, second, *_ = self.ranked(grid, laboratory.PLACINGS, TUNING_SEEDS[:1])
        finalists = [best, second, replace(best, lr=best.lr / 1.5), replace(best, lr=best.lr * 1.5)]
        return next(iter(self.ranked(finalists, laboratory.PLACINGS, TUNING_SEEDS[1:]).items()))

    def check_group_size(self) -> dict[str, Costs]:
        """Return the steps and the tokens of two chains and of eight, each at its better rate."""
        found = {}
        for keys in (CHAINS[0], CHAINS[-1]):
            best, _ = self.ranked([Setting(keys, *each) for each in SCHEDULES[:2]], ["spread"], TUNING_SEEDS)
            runs = self.costs(Run(best, "spread", seed) for seed in TUNING_SEEDS)
            found[keys] = {name: geometric_mean(run[name] for run in runs) for name in ("steps", COSTS[0])}
        return found


def estimate(logs: np.ndarray) -> dict[str, float]:
    """Return the exponential of the mean of bootstrap draws' first row, and their 95% interval."""
    low, high = np.exp(np.percentile(logs[1:], [2.5, 97.5]))
    return {"mean": math.exp(logs[0]), "low": float(low), "high": float(high)}


def summarise(results: dict[str, dict[str, list[Costs]]], best: str) -> dict[str, object]:
    """Return each arm's geometric mean costs, and ratios between arms, with intervals over the seeds."""
    rng = np.random.default_rng(0)

    def draws(runs: list[Costs], cost: str) -> np.ndarray:
        logs = np.log([run[cost] for run in runs])
        return np.append(logs.mean(), rng.choice(logs, (10_000, len(logs))).mean(axis=1))

    summary: dict[str, object] = {}
    for cost in COSTS:
        logs = {
            arm: {placing: draws(runs, cost) for placing, runs in each.items()}
            for arm, each in results.items()
        }
        for each in logs.values():
            each["all"] = np.mean(list(each.values()), axis=0)
        pairs = [("chains", arm) for arm in logs if arm != "chains"]
        pairs += [("chains with choice", "forks with choice")] if "chains with choice" in logs else []
        summary[cost] = {
            arm: {placing: estimate(x) for placing, x in each.items()} for arm, each in logs.items()
        }
        summary[f"{cost}_ratios"] = {
            f"{a} / {b}": {placing: estimate(logs[a][placing] - logs[b][placing]) for placing in logs[a]}
            for a, b in pairs
        }
    ratio = summary[f"{COSTS[0]}_ratios"][f"chains / {best}"]["all"]
    missed = {
        arm: sum("missed" in run for runs in each.values() for run in runs) for arm, each in results.items()
    }
    return summary | {
        "missed": missed,
        "best": best,
        "ratio": ratio["mean"],
        "interval": [ratio["low"], ratio["high"]],
    }


def tables(summary: dict) -> str:
    parts = []
    for key in (f"{cost}{suffix}" for cost in COSTS for suffix in ("", "_ratios")):
        form = (
            "{mean:.2f} ({low:.2f} to {high:.2f})"
            if key.endswith("ratios")
            else "{mean:,.0f} ({low:,.0f} to {high:,.0f})"
        )
        rows = [[name, *(form.format(**each) for each in row.values())] for name, row in summary[key].items()]
        parts.append(lay_out_table([[key.replace("_", " "), *next(iter(summary[key].values()))], *rows]))
    rest = {key: value for key, value in summary.items() if not key.startswith(COSTS)}
    return "\n\n".join([*parts, json.dumps(rest, indent=2)])


def whole_study(study: Study) -> dict[str, object]:
    check, tuned, results = study.check_group_size(), {}, {}
    for arm, variants in ARMS.items():
        setting, _ = tuned[arm] = study.tune(variants)
        costs = study.costs(
            Run(setting, placing, seed) for placing in laboratory.PLACINGS for seed in RESULT_SEEDS
        )
        results[arm] = {
            placing: costs[n * len(RESULT_SEEDS) :][: len(RESULT_SEEDS)]
            for n, placing in enumerate(laboratory.PLACINGS)
        }
    best = min(
        OURS, key=lambda arm: tuned[arm][1]
    )  # By the tuning seeds, so that the results do not choose it.
    settings = {
        arm: asdict(setting) | {"tuning_tokens": round(cost)} for arm, (setting, cost) in tuned.items()
    }
    return summarise(results, best) | {"settings": settings, "group_size_check": check}


def quick_study(study: Study) -> dict[str, object]:
    """Two untuned arms on two seeds, to a lower target. It shows only that the parts work."""
    arms = {"chains": Setting(CHAINS[2], 8, 2e-3), "forks": Setting(FORKS[1], 8, 2e-3)}
    results = {
        arm: {"late": study.costs(Run(each, "late", seed, 0.5) for seed in (0, 1))}
        for arm, each in arms.items()
    }
    return summarise(results, "forks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help=quick_study.__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, with a core each")
    parser.add_argument("--out", type=Path, default=Path("runs/budget"))
    arguments = parser.parse_args()
    summary = (quick_study if arguments.quick else whole_study)(
        Study(arguments.out.absolute(), arguments.jobs)
    )
    print(json.dumps(summary) if arguments.json else tables(summary))
