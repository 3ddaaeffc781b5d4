"""Kills a tiny run's roles at random, and audits what it leaves. Then watches an undisturbed one for leaks.

python -m benchmarks.chaos [--kills 200] [--steps 500] [--seed 0] [--only chaos|soak] [--json]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from tests.audit import audit
from tests.jobs.faults import plant
from tests.processes import TITLES, processes_of
from tests.tiny_folder import save_tiny_model
from tests.tiny_run import tiny_overrides

ROLES = [*TITLES, "driver", "node"]
# For a kill during a background publish or checkpoint: the function that is then running, and whom to kill.
MOMENTS = {"publish": "send_share", "checkpoint": "write_share"}
VICTIMS = ["worker", "weights", "queue", "generator", "driver"]
# A tiny model's share is sent in a moment. On request, the first rank to send or write its own lingers.
LINGERING = """
import contextlib, os, time
def lingering(name, function):
    def call(*arguments):
        result = function(*arguments)
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{folder}/asked-{{name}}", f"{folder}/lingers-{{name}}")
            time.sleep(5)
        return result
    return call
for name in {names}:
    setattr(module, name, lingering(name, getattr(module, name)))
"""
SETTINGS = [
    *("warm_start.epochs=30", "flow.groups_per_step=2", "expansion.branches=1", "env.max_turns=1"),
    *("loss.entropy=0.001", "learner.lr=1e-4", "run.checkpoint_every=5", "run.timeout_s=240"),
    *("eval={every: 50, limit: 4, splits: [validation, test]}", "generator.cache_tokens=2048"),
]


class Run:
    def __init__(self, folder: Path, model: str, steps: int) -> None:
        self.dir, self._log = folder, Path(f"{folder}.log")
        self._settings = tiny_overrides(model, folder, *SETTINGS, f"run.steps={steps}")
        self._faults, self.ranks, self.failures = Path(tempfile.mkdtemp(dir=folder.parent)), 1, 0
        patch = LINGERING.format(folder=self._faults, names=[*MOMENTS.values()])
        plant(self._faults, {"actors.workers.publisher": patch})
        self.launch()

    def launch(self) -> None:
        """Start the run, on two ranks under Ray Train and on one rank in turn."""
        self.ranks = 3 - self.ranks
        paths = os.pathsep.join(filter(None, [str(self._faults), os.environ.get("PYTHONPATH")]))
        with self._log.open("a") as log:
            command = [sys.executable, "-m", "jobs.train", "two-hops", *self._settings]
            self.driver = psutil.Popen(
                [*command, f"learner.workers={self.ranks}"],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": paths},
            )

    def linger_in(self, function: str) -> None:
        """Return once a rank has done its part of a publish or a checkpoint, which is not yet committed."""
        (self._faults / f"asked-{function}").touch()
        self.until((marker := self._faults / f"lingers-{function}").exists, function)
        marker.unlink()

    def summary(self) -> dict:
        with suppress(FileNotFoundError):
            return json.loads((self.dir / "summary.json").read_text())
        return {"steps": 0}

    def reach(self, step: int) -> None:
        self.until(lambda: self.summary()["steps"] >= step, f"step {step}")

    def until(self, has_reached: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + 600
        while not has_reached():
            if self.driver.poll() is not None or time.monotonic() > deadline:
                self.failures += 1  # It goes on, so that an hour's run can find more than one fault.
                print(
                    f"FAILED to reach {what}.\n{self._log.read_text()[-3000:]}", file=sys.stderr, flush=True
                )
                self.kill("node", random.Random())
                if self.failures > 3:
                    sys.exit(1)
                self.driver.wait()
                self.launch()
                deadline = time.monotonic() + 600
            time.sleep(0.1)

    def kill(self, role: str, rng: random.Random) -> bool:
        with suppress(psutil.NoSuchProcess):
            if role in ("driver", "node"):
                self.orphans = self.driver.children(recursive=True)
                victims = [self.driver, *(self.orphans if role == "node" else ())]
            else:
                victims = rng.sample(found, 1) if (found := processes_of(role)) else []
            for victim in victims:
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            return bool(victims)
        return False

    def end_orphans(self) -> int:
        def alive() -> list[psutil.Process]:
            found = []
            for each in self.orphans:
                with suppress(psutil.NoSuchProcess):
                    found += [each] if each.is_running() and each.status() != psutil.STATUS_ZOMBIE else []
            return found

        deadline = time.monotonic() + 10
        while (left := alive()) and time.monotonic() < deadline:
            time.sleep(0.2)
        for each in left:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return len(left)


def chaos(run: Run, kills: int, steps: int, seed: int) -> dict:
    """Each role in turn, shuffled. Three kills in four come while the run is recovering from the last."""
    rng, started, kinds, made = random.Random(seed), time.monotonic(), [*ROLES, *MOMENTS], Counter()
    order = [role for _ in range(kills) for role in rng.sample(kinds, len(kinds))][:kills]
    for number, kind in enumerate(order):
        if number % 4 == 0:
            run.reach(max(run.summary()["steps"] + 1, int(0.9 * steps * number / kills)))
        time.sleep(rng.uniform(0, 3 if number % 4 else 0.3))
        role = rng.choice(VICTIMS) if kind in MOMENTS else kind
        role = "learner" if role == "worker" and run.ranks == 1 else role
        if kind in MOMENTS:
            run.linger_in(MOMENTS[kind])
        run.until(partial(run.kill, role, rng), f"a {role} to kill")
        made[what := f"{role} in a {kind}" if kind in MOMENTS else role] += 1
        print(
            f"{number + 1}: killed the {what} at step {run.summary()['steps']}", file=sys.stderr, flush=True
        )
        if role in ("driver", "node"):
            run.driver.wait()
            print(f"{run.end_orphans()} processes outlived it by 10 s", file=sys.stderr)
            run.launch()
    run.reach(steps)
    assert run.driver.wait(300) == 0
    summary = run.summary()
    assert [each["step"] for each in summary["eval"]] == sorted({*range(0, steps, 50), steps})
    figures = {
        "kills": dict(sorted(made.items())),
        "failures": run.failures,
        "launches": summary["launches"],
        "rollbacks": len(summary["rollbacks"]),
    }
    return figures | audit(run.dir) | {"minutes": (time.monotonic() - started) / 60}


def soak(run: Run, steps: int) -> dict:
    """Megabytes, as the median of the second fifth of the run and that of the last."""
    samples: dict[str, list[float]] = {}
    for step in range(steps // 50, steps, steps // 50):
        run.reach(step)
        for name, size in sizes(run).items():
            samples.setdefault(name, []).append(size / 1e6)
    ray.shutdown()  # Or the end of the run's Ray would end this process too.
    assert (run.driver.wait(300), run.failures) == (0, 0)
    return {name: [median(values[10:20]), median(values[-10:])] for name, values in samples.items()}


def sizes(run: Run) -> dict[str, float]:
    memory, disk, address = 0, Counter(), None
    for process in (run.driver, *run.driver.children(recursive=True)):
        with suppress(psutil.Error):
            memory += (info := process.memory_info()).rss - info.shared
            if process.name() == "raylet":
                address = next(each for each in process.cmdline() if each.startswith("--gcs-address"))
    for path in run.dir.rglob("*"):
        with suppress(FileNotFoundError):
            disk[path.relative_to(run.dir).parts[0]] += path.stat().st_size
    if not ray.is_initialized():
        ray.init(address.partition("=")[2], log_to_driver=False, logging_level="ERROR")
    store = get_memory_info_reply(get_state_from_address(address.partition("=")[2])).store_stats
    trees, checkpoints = disk.pop("trees"), disk.pop("checkpoints")
    found = {
        "memory": memory,
        "object_store": store.object_store_bytes_used,
        "spilled": store.spilled_bytes_total,
    }
    return found | {"checkpoints": checkpoints, "metrics_and_logs": disk.total(), "trees": trees}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--kills": 200, "--steps": 500, "--seed": 0}.items():
        parser.add_argument(option, type=int, default=default)
    parser.add_argument("--only", choices=["chaos", "soak"])
    parser.add_argument("--out", type=Path, help="an empty folder to keep the runs in")
    parser.add_argument("--json", action="store_true")
    given, result = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        out = given.out or Path(scratch)
        tiny = save_tiny_model(out / "model")
        if given.only != "soak":
            result["chaos"] = chaos(
                Run(out / "chaos", tiny, given.steps), given.kills, given.steps, given.seed
            )
        if given.only != "chaos":
            result["soak"] = soak(Run(out / "soak", tiny, given.steps), given.steps)
    print(json.dumps(result, indent=None if given.json else 2))
    sys.exit(1 if result.get("chaos", {}).get("failures") else 0)
