"""Times `raypipe train`, run as a user runs it."""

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
    whole_s: float

    @property
    def clock(self) -> list[float]:
        """At the end of each step, from the first published weights. Saving checkpoints is left out."""
        return list(accumulate(step["time/step_s"] for step in self.steps))


def train(recipe: str, overrides: list[str], folder: Path) -> Trained:
    command, started = [sys.executable, "-m", "jobs.train", recipe, *overrides], time.monotonic()
    ended = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    run = StoredRun(str(folder / "run"))
    return Trained(run, [line for step, line in run.metrics().items() if step], time.monotonic() - started)
