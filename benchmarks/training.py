"""Times `raypipe train`, run as a user runs it."""

import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from sides import CHECKOUT

from raypipe.runs.stored import StoredRun


@dataclass(frozen=True)
class Trained:
    run: StoredRun
    steps: list[dict[str, float]]
    start_s: float  # from the command to the first published weights

    @property
    def clock(self) -> list[float]:
        """At the end of each step, from the first published weights. Saving checkpoints is left out."""
        return list(accumulate(step["time/step_s"] for step in self.steps))


def train(recipe: str, overrides: list[str], folder: Path, stop_after: int | None = None) -> Trained:
    command, started = [sys.executable, "-m", "jobs.train", recipe, *overrides], time.time()
    with subprocess.Popen(
        command, cwd=CHECKOUT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as job:
        said, first_step_at = [], None
        for line in job.stderr:
            said.append(line)
            first_step_at = first_step_at or ("step 1/" in line and time.time())
            if f"step {stop_after}/" in line:
                job.send_signal(signal.SIGTERM)
    if job.returncode not in (0, 130):
        sys.exit("".join(said))
    run = StoredRun(str(folder / "run"))
    steps = [line for step, line in run.metrics().items() if step]
    return Trained(run, steps, first_step_at - steps[0]["time/step_s"] - started)
