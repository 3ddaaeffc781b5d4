"""A step of `raypipe train` on Ray, against the same step in one process with nothing around it.

The run is synchronous, so that the other side can sample the same problems with the same seeds and weights.
That side only samples, scores, trains and copies the weights into its engine. The ratio is of their seconds.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

from sides import begin, parser, report
from training import train
from workload import Workload

from raypipe.learning.schedule import learning_rate
from raypipe.util.seeds import derive_seed


def on_ray(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        settings = [*work.overrides(Path(scratch)), f"run.seed={seed}", f"run.steps={steps}"]
        trained = train(work.source, [*settings, "flow.max_staleness=0"], Path(scratch))
        batches[seed] = [
            [(each.id, each.problem_id) for each in trained.run.groups(n + 1)] for n in range(steps)
        ]
    timed = trained.steps[1:]  # The first step of each side makes its kernels and claims its memory.
    return {name: fmean(each[key] for each in timed) for name, key in FIGURES.items()}


async def in_one_process(seed: int) -> dict[str, float]:
    async def weights() -> AsyncIterator[dict]:
        yield dict(learner.weights())

    learner, by_id, timed = work.learner(work.model()), {each.id: each for each in work.splits["train"]}, []
    with closing(work.engine()) as engine:
        for step, batch in enumerate(batches[seed], 1):
            started, seeds = time.monotonic(), [derive_seed(seed, "group", ticket, 0) for ticket, _ in batch]
            grown = await work.grow(
                engine, work.task.make_expansion(), [by_id[name] for _, name in batch], seeds
            )
            sampled, lr = time.monotonic(), learning_rate(work.recipe.learner, step, steps)
            # In the engine's thread, since a second pool of OpenMP threads would slow both.
            result = await asyncio.wrap_future(engine._worker.submit(learner.step, grown.groups, lr))
            learned = time.monotonic()
            await engine.update_weights(step, weights())
            timed.append((time.monotonic() - started, learned - sampled, result["packed_tokens"]))
    return dict(zip(FIGURES, map(fmean, zip(*timed[1:], strict=True)), strict=True))


FIGURES = {"step_s": "time/step_s", "learning_s": "time/learn_s", "packed_tokens": "learner/packed_tokens"}

if __name__ == "__main__":
    given, work, batches = begin(parser(__doc__)), Workload(), {}
    steps, found = 2 if given.quick else 5, {"on_ray": [], "in_one_process": []}
    for seed in range(given.rounds):  # Not `in_turn`: the run must come first, since it chooses the problems.
        found["on_ray"].append(on_ray(seed))
        found["in_one_process"].append(asyncio.run(in_one_process(seed)))
    ratios = [real["step_s"] / plain["step_s"] for real, plain in zip(*found.values(), strict=True)]
    report(given, median(ratios), ratio_by_round=ratios, **found)
