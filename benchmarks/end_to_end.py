"""`raypipe train` against TRL's GRPOTrainer, on the recipe `two-hops` or on episodes of ten turns.

`ratio` is our trees' median paths a second over TRL's, early in a run, and `ratio_of_chains` is our chains'.
Start-up is given apart. In the first round, TRL and our chains, which the docs recommend for short episodes,
go on until they reach the same held-out exact match.
"""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from unittest.mock import patch

from generate import GenerateEngine
from packing import one_at_a_time, skip_nothing
from sides import CHECKOUT, begin, in_turn, parser, peer_python, report
from training import train
from workload import PATHS, Workload

from raypipe.expansion.random_branches import RandomBranches
from raypipe.learning.packing import pack_paths
from raypipe.util.cores import run_in_temporary_thread

EVERY = 4  # steps between evaluations
CHAINS = [f"expansion={{kind: chains, chains: {PATHS}}}", "advantage=group"]
RACERS = ("trl", "our_chains")
SAVINGS = ("none", "engine", "skipping", "packing", "trees")


def trl(seed: int, steps: int, target: float = 0.0) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        out, started = Path(scratch, "out.json"), time.time()
        flags = [f"--seed={seed}", f"--steps={steps}", f"--target={target}", f"--every={EVERY}"]
        flags += [f"--micro-batch={given.trl_micro_batch}", f"--questions={given.questions}"]
        flags += [f"--workload={work.source}", f"--sampler={given.trl_sampler}"]
        subprocess.run(
            [peers, CHECKOUT / "benchmarks/trl_side.py", out, *flags], check=True, cwd=CHECKOUT, env=untouched
        )
        found = json.loads(out.read_text())
    return {
        "clock": list(accumulate(found["seconds"])),
        "start_s": found["began_at"] - started,
        "sampling_share": sum(found["sampling_s"]) / sum(found["seconds"]),
        "turns": median(found["turns"]),
        "exact_match": {int(step): value for step, value in found["exact_match"].items()},
    }


def ours(method: list[str], seed: int, steps: int, target: float = 0.0) -> dict:
    """It is stopped, and not made shorter, so that it samples ahead and sets its rate as a whole run does."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*work.overrides(Path(scratch)), *method, f"run.seed={seed}"]
        settings += [f"run.checkpoint_every={EVERY if target else 999}", "run.keep_checkpoints=99"]
        trained, scores = train(work.source, settings, Path(scratch), stop_after=steps), {}
        for checkpoint in trained.run.checkpoints() if target else ():
            if checkpoint.step % EVERY == 0 and max(scores.values(), default=0) < target:
                scores[checkpoint.step] = work.exact_match(dict(checkpoint.weights()), given.questions)
    return {"clock": trained.clock[:steps], "start_s": trained.start_s, "exact_match": scores}


def sources(batch: int) -> dict[str, float]:
    """The seconds of a synchronous step, with each saving and all before it."""
    problems, chains = work.problems(batch, 1 if given.quick else None), RandomBranches(PATHS)
    work.grow_once(GenerateEngine(work.model(), work.tokenizer), chains, problems[:1])  # For its kernels.
    slow = work.grow_once(GenerateEngine(work.model(), work.tokenizer), chains, problems)
    quick = work.grow_once(work.engine(), chains, problems)
    trees = work.grow_once(work.engine(), work.task.make_expansion(), problems)

    def learn(groups: list, packer: object) -> float:
        with patch("raypipe.learning.learner.pack_paths", packer):
            started = time.monotonic()
            run_in_temporary_thread(lambda: learner.step(groups, lr=0.0))
            return time.monotonic() - started

    for packer in (pack_paths, one_at_a_time):  # Kernels are made, and memory is claimed, on first use.
        learn(skip_nothing(trees.groups[:1]), packer)
    unskipped = learn(skip_nothing(quick.groups), one_at_a_time)
    seconds = [slow.seconds + unskipped, quick.seconds + unskipped]
    seconds += [quick.seconds + learn(quick.groups, packer) for packer in (one_at_a_time, pack_paths)]
    return dict(zip(SAVINGS, [*seconds, trees.seconds + learn(trees.groups, pack_paths)], strict=True))


def time_to(target: float, side: dict) -> dict:
    reached = [step for step, value in side["exact_match"].items() if value >= target]
    seconds = side["clock"][reached[0] - 1] if reached else None
    return {"seconds": seconds, "trained_for_s": side["clock"][-1], "exact_match": side["exact_match"]}


if __name__ == "__main__":
    flags = parser(__doc__, rounds=3)
    flags.add_argument(
        "--target", type=float, default=0.85, help="the exact match to reach; 0 leaves that out"
    )
    flags.add_argument("--questions", type=int, default=120, help="held out, to measure it on")
    flags.add_argument("--trl-micro-batch", type=int, default=4, help="raise it on a GPU")
    flags.add_argument("--trl-sampler", choices=["vllm", "generate"], default="vllm")
    flags.add_argument("--ten-turns", action="store_true", help="the second workload, which has no target")
    flags.add_argument("--sources", action="store_true", help="also time our savings, one at a time")
    peers, given = peer_python(".venv-peers", "setup-peers"), begin(flags)
    untouched = dict(os.environ)  # A first warm start sets LOCAL_RANK, which TRL would take for a launcher's.
    os.chdir(CHECKOUT)
    work = Workload("benchmarks/ten-turns.yaml" if given.ten_turns else "two-hops")
    steps, paths = 1 if given.quick else EVERY, PATHS * work.recipe.flow.groups_per_step
    sides = {
        "trl": trl,
        "our_trees": partial(ours, []),
        "our_chains": partial(ours, CHAINS),
    }
    target = 0 if given.quick or given.ten_turns else given.target

    def turn(name: str, seed: int) -> dict:
        goes_on = target and not seed and name in RACERS
        return sides[name](seed, work.recipe.run.steps, target) if goes_on else sides[name](seed, steps)

    timed = in_turn({name: partial(turn, name) for name in sides}, given.rounds)
    by_round = {
        name: [paths * steps / run["clock"][steps - 1] for run in runs] for name, runs in timed.items()
    }
    speeds = {name: median(values) for name, values in by_round.items()}
    figures = {
        "ratio_of_chains": speeds["our_chains"] / speeds["trl"],
        "paths_a_second": speeds,
        "paths_a_second_by_round": by_round,
        "trl_sampling_share": median(each["sampling_share"] for each in timed["trl"]),
        "turns": median(each["turns"] for each in timed["trl"]),
        "start_up_s": {name: median(each["start_s"] for each in runs) for name, runs in timed.items()},
    }
    if target:
        figures["exact_match_at_first"] = work.exact_match({}, given.questions)
        figures[f"time_to_{target}"] = {name: time_to(target, timed[name][0]) for name in RACERS}
    if given.sources:
        learner = work.learner(work.model())
        ladders = [sources(batch) for batch in range(given.rounds)]
        figures["sources"] = {name: median(each[name] for each in ladders) for name in SAVINGS}
    report(given, speeds["our_trees"] / speeds["trl"], **figures)
