"""The account of a run in progress, kept alike in the run directory and in MLflow."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from raypipe.evaluation.metrics import paired_gain, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.runs.directory import FORMAT, RunDirectory
from raypipe.runs.tracking import Tracker
from raypipe.secrets import redact

_SUMMARY_KEYS = {"test": "eval", "validation": "validation"}


class RunRecord:
    def __init__(self, directory: RunDirectory, tracker: Tracker) -> None:
        self._directory = directory
        self._tracker = tracker
        self._started = time.monotonic()
        self._lines: dict[int, dict[str, float]] = {}
        self._first_predictions: dict[str, Sequence[Prediction]] = {}
        tracker.start()
        self.summary: dict[str, Any] = {
            "format": FORMAT,
            "status": "running",
            "steps": 0,
            "eval": [],
            "validation": [],
            "dropped": {},
            "dir": redact(directory.folder.location),
            "mlflow": {"uri": redact(tracker.uri), "run_id": tracker.run_id},
            "ray_name": f"raypipe-{tracker.run_id:.8}",  # of its actors, and in Prometheus
        }
        self._save()

    def add_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self.summary["steps"] = step
        self._log(step, {**metrics, "time/elapsed_s": time.monotonic() - self._started})

    def add_evaluation(self, split: str, step: int, predictions: Sequence[Prediction]) -> dict[str, float]:
        self._directory.write_predictions(split, step, predictions)
        figures = summarize(predictions)
        entry: dict[str, Any] = {"step": step, **figures}
        first = self._first_predictions.setdefault(split, predictions)
        for metric in ("em", "f1") if step else ():
            if gain := paired_gain(first, predictions, metric):
                entry[f"{metric}_gain"] = asdict(gain)
        self.summary[_SUMMARY_KEYS[split]].append(entry)
        self._log(step, {f"{split}/{name}": value for name, value in figures.items()})
        return figures

    def close(self, status: str, error: str | None = None) -> None:
        self.summary["status"] = status
        if error is not None:
            self.summary["error"] = redact(error)
        self._tracker.end(status, self.summary.get("error"))
        self._save()

    def _log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.setdefault(step, {"step": step}).update(metrics)
        self._directory.write_metrics(line for _, line in sorted(self._lines.items()))
        self._tracker.log(step, metrics)
        self._save()

    def _save(self) -> None:
        self.summary["seconds"] = round(time.monotonic() - self._started, 1)
        self._directory.write_summary(self.summary)
