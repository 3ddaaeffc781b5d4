"""Runs the quickstart once for each seed, and prints what it learned, its times and its peak memory.

To compare two versions, run it in turn with and without `--checkout`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

POLL_S, SAMPLE_EVERY_S = 0.25, 3


def memory_of(job: psutil.Process) -> int:
    """Return the sum of proportional set sizes, so that shared pages count once. Linux only."""
    total = 0
    with suppress(psutil.Error):
        for process in [job, *job.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def has_rolled_out(log: Path) -> bool:
    text = log.read_text(errors="replace") if log.exists() else ""
    return "generator-0: sampling" in text or "generator-0: evaluating" in text


def measure(seed: str, overrides: list[str], scratch: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "jobs.train", "quickstart", f"run.seed={seed}", f"run.dir={scratch}/run"]
    started = sampled_at = spoke_at = time.monotonic()
    figures, said, size = {"seed": int(seed), "peak_gb": 0.0, "longest_silence_s": 0.0}, scratch / "said", 0
    with said.open("w") as output:
        place = {"cwd": given.checkout, "env": os.environ | {"PYTHONPATH": str(given.checkout)}}
        job = psutil.Popen([*command, *overrides], stdout=output, stderr=output, **place)
    while job.poll() is None:
        time.sleep(POLL_S)
        figures["longest_silence_s"] = max(figures["longest_silence_s"], (now := time.monotonic()) - spoke_at)
        if said.stat().st_size > size:
            size, spoke_at = said.stat().st_size, now
        if now - sampled_at > SAMPLE_EVERY_S:
            sampled_at, figures["peak_gb"] = now, max(figures["peak_gb"], memory_of(job) / 1e9)
        if "first_rollout_s" not in figures and has_rolled_out(scratch / "run/run.log"):
            figures["first_rollout_s"] = now - started
            if given.start_only:
                job.kill()
                job.wait()
                return figures
    figures["seconds"] = time.monotonic() - started
    print(said.read_text(), file=sys.stderr)
    if job.returncode:
        sys.exit(job.returncode)
    summary = json.loads((scratch / "run/summary.json").read_text())
    first, *_, last = summary["eval"] or summary["validation"]
    at_step_0 = {f"{name}_at_step_0": first[name] for name in ("well_formed", "em")}
    return figures | at_step_0 | {"em_at_end": last["em"], "questions": last["n"]}


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("words", nargs="*", metavar="SEED or KEY=VALUE")
    flags.add_argument("--checkout", type=Path, default=Path(__file__).resolve().parents[1], help="to run")
    flags.add_argument("--busy", action="store_true", help="beside a process that keeps one core busy")
    flags.add_argument("--start-only", action="store_true", help="stop at the first rollout")
    given = flags.parse_intermixed_args()
    for seed in [each for each in given.words if "=" not in each] or ["0", "1", "2"]:
        with ExitStack() as stack:
            if given.busy:
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            figures = measure(seed, [each for each in given.words if "=" in each], scratch)
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)
