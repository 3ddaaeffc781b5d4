"""Lists the runs in a folder."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raypipe.evaluation.history import reported_split
from raypipe.evaluation.metrics import relevant
from raypipe.store.claim import CLAIM, is_claimed
from raypipe.store.stored import StoredRun, names_in
from raypipe.util.errors import InputError, first_line
from raypipe.util.secrets import redact
from raypipe.util.storage import Folder

_SUMMARY = "summary.json"
_ENDINGS = {"finished": "finished", "failed": "failed", "interrupted": "stopped"}
_MAX_ERROR_CHARACTERS = 200


@dataclass
class Listed:
    """One row of the list. What could not be read is None."""

    name: str
    dir: str
    status: str = "unreadable"  # or running, finished, failed, stopped or unknown
    job: str | None = None
    steps: int | None = None
    planned_steps: int | None = None
    metric: dict[str, Any] | None = None  # its `name`, `value`, `split` and `step`, and `n` and `failed`
    age_s: float | None = None  # since the summary was last written
    error: str | None = None  # why the run failed, or what could not be read


def list_runs(location: str | None) -> list[Listed]:
    """Return the runs in a folder, by default `runs`, newest first. The folder may itself be a run."""
    folder = Folder(location or "runs")
    names = names_in(folder.location)
    if location and not names and not folder.exists_as_folder():
        raise InputError(f"{location} is not a folder. Check the path.")
    with ThreadPoolExecutor(8) as pool:  # In an object store, each run takes several requests.
        found = [run for run in pool.map(lambda name: _describe(name, folder / name), names) if run]
    if not found and (itself := _describe(redact(location or "runs"), folder)):
        return [itself]
    return sorted(found, key=lambda run: math.inf if run.age_s is None else run.age_s)


def _describe(name: str, folder: Folder) -> Listed | None:
    """Return a folder's row, with as much as can be read, or None if it shows no sign of a run."""
    row = Listed(name, redact(folder.location))
    try:
        if folder.has(_SUMMARY):
            row.age_s = round(max(0, time.time() - folder.modified(_SUMMARY)), 1)
        elif not folder.has(CLAIM):
            return None
        elif is_claimed(folder):  # It has only just started.
            row.status = "running"
            return row
        _fill_in(row, StoredRun(folder.location))
    except (InputError, OSError) as error:
        row.error = redact(first_line(error))
    except Exception as error:  # A foreign or edited file can hold anything, and must not hide other runs.
        row.error = redact(f"Its files are not as raypipe writes them ({type(error).__name__}: {error}).")
    return row


def _fill_in(row: Listed, run: StoredRun) -> None:
    summary = run.summary
    row.job, row.steps = str(summary["job"]), int(summary["steps"])
    row.status = _status(run)
    row.error = redact(summary["error"]) if summary.get("error") else None
    if row.job == "train":
        row.planned_steps = int(run.values["run"]["steps"])
    split = reported_split(run.evaluations("test"), run.evaluations("validation"))
    for last in run.evaluations(split)[-1:]:
        if name := next((m.name for m in relevant(run.task.metrics, [last]) if m.is_headline), None):
            counts = {key: int(last.get(key, 0)) for key in ("n", "failed")}
            row.metric = {
                "name": name,
                "value": float(last[name]),
                "split": split,
                "step": last["step"],
            } | counts


def _status(run: StoredRun) -> str:
    """Return a run's status. A killed run's summary still says `running`, so its claim decides."""
    if run.summary["status"] != "running":
        return _ENDINGS[run.summary["status"]]
    if run.summary["job"] == "train":  # An evaluation takes no claim.
        with suppress(OSError):
            return "running" if is_claimed(run.folder) else "stopped"
    return "unknown"


def format_runs(runs: Sequence[Listed]) -> str:
    """Return the runs as a table, followed by their errors."""
    if not runs:
        return "There are no runs in this folder."
    rows = [("RUN", "STATUS", "STEPS", "METRIC", "AGE"), *map(_cells, runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    errors = [f"{run.name}: {_shortened(run.error)}" for run in runs if run.error]
    return "\n".join([*table, "", *errors]).rstrip()


def _cells(run: Listed) -> tuple[str, str, str, str, str]:
    steps = "/".join(str(count) for count in (run.steps, run.planned_steps) if count is not None)
    metric = "{split}/{name} {value:.3f} at step {step}".format(**run.metric) if run.metric else "-"
    if run.metric and run.metric["failed"]:
        metric += f" ({run.metric['n']:,} of {run.metric['n'] + run.metric['failed']:,})"
    name = f"{run.name} (eval)" if run.job == "eval" else run.name
    return name, run.status, steps or "-", metric, "-" if run.age_s is None else _duration(run.age_s)


def _duration(seconds: float) -> str:
    for unit, size in {"d": 86_400, "h": 3600, "min": 60}.items():
        if seconds >= size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _shortened(error: str) -> str:
    line = " ".join(error.split())
    return line if len(line) <= _MAX_ERROR_CHARACTERS else f"{line[:_MAX_ERROR_CHARACTERS]}..."
