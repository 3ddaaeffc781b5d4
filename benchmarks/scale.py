"""The real queue, judges, weight store and loops, with 256 generators and a learner that only sleep.

The ratio is the learner's sleep over the time of a step, after the first. It also runs at a tenth of that.
"""

import tempfile
from contextlib import suppress
from statistics import fmean

import psutil
import simulated
from sides import begin, in_turn, parser, report

from actors.runtime.cluster import connect
from actors.runtime.host import Host
from actors.runtime.waiting import MAX_CONCURRENCY
from actors.workers.events import GeneratorLinks, LearnerLinks, Stepped
from actors.workers.judge import Judge
from actors.workers.queue import Queue
from actors.workers.weights import WeightStore
from raypipe.config.loading import load_recipe
from raypipe.launch.layout import lay_out
from raypipe.launch.resuming import Start
from raypipe.problem import Problem
from raypipe.store.directory import RunDirectory

PROCESSES, JUDGES = 4, 2
ROLES = ("Queue", "WeightStore", "Judge", "Host", "Generators", "raylet", "gcs_server")


def cpu_seconds() -> dict[str, float]:
    spent = dict.fromkeys(ROLES, 0.0)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = "".join(process.cmdline()).removeprefix("ray::").partition(".")[0].strip()
            if (role := title if title in spent else process.name()) in spent:
                spent[role] += sum(process.cpu_times()[:2])
    return spent


def measure(generators: int, steps: int, folder: str) -> dict[str, float]:
    import ray

    def start(role: type, *arguments: object, **options: object) -> object:
        started.append(ray.remote(role).options(num_cpus=0, **options).remote(*arguments))
        return started[-1]

    groups, started = 2 * generators, []
    settings = [f"flow.groups_per_step={groups}", "model.device=cpu", "warm_start=null", "eval.splits=[]"]
    recipe = load_recipe(
        "two-hops", [*settings, "run.steps=999", "run.checkpoint_every=999", "run.timeout_s=300"]
    )
    RunDirectory(folder).write_config(recipe)
    layout, names = lay_out(recipe, {}, can_grow=False), [f"generator-{n}" for n in range(generators)]
    problems = [Problem("made up", str(n), "q", ("a",)) for n in range(10_000)]
    queue = start(Queue, "scale", problems, recipe, max_concurrency=MAX_CONCURRENCY)
    store = start(WeightStore, max_concurrency=MAX_CONCURRENCY)
    judges = [start(Judge, recipe, {}, queue) for _ in range(JUDGES)]
    links = GeneratorLinks("scale", {}, store, queue, judges)
    pools = [start(simulated.Generators, names[n::PROCESSES], layout, links) for n in range(PROCESSES)]
    ray.get([pool.__ray_ready__.remote() for pool in pools])
    running = [pool.run.remote() for pool in pools]
    running += [
        start(Host).call.remote(
            simulated.learn, layout, LearnerLinks("scale", folder, queue, store, Start(), None, "")
        )
    ]
    seen, spent = [], []
    while len(seen) <= steps + 1:
        done, _ = ray.wait([queue.next_event.remote(False), *running])
        if isinstance(event := ray.get(done[0]), Stepped):
            seen.append(event.metrics)
            spent.append(cpu_seconds())
    for actor in reversed(started):
        ray.kill(actor)
    assert all(step["rollout/groups"] == groups for step in seen[1:])
    cost = {role: 1000 * (spent[-1][role] - spent[1][role]) / (steps * groups) for role in ROLES}
    cost["Learner"] = cost.pop("Host")
    return {
        "share_of_ideal": simulated.STEP_S / fmean(step["time/step_s"] for step in seen[2:]),
        "waiting_s": fmean(step["time/wait_s"] for step in seen[2:]),
        "share_outside_training_and_waiting": fmean(
            1 - (step["time/learn_s"] + step["time/wait_s"]) / step["time/step_s"] for step in seen[2:]
        ),
        "cpu_ms_a_group": sum(cost.values()),
        **{f"of_which_{role}": value for role, value in cost.items()},
    }


def side(generators: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        return measure(generators, 1 if given.quick else 3, scratch)


if __name__ == "__main__":
    given = begin(parser(__doc__, rounds=2), preloads=False)
    with connect():
        import ray

        ray.cloudpickle.register_pickle_by_value(simulated)
        found = {
            name: {figure: fmean(each[figure] for each in rounds) for figure in rounds[0]}
            for name, rounds in in_turn(
                {"tenth": lambda _: side(26), "whole": lambda _: side(256)}, given.rounds
            ).items()
        }
    growth = found["whole"]["cpu_ms_a_group"] / found["tenth"]["cpu_ms_a_group"]
    report(given, found["whole"]["share_of_ideal"], cost_a_group_over_that_at_a_tenth=growth, **found)
