"""The account of a run in progress, kept alike in the run directory and in MLflow."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from raypipe.evaluation.bootstrap import paired_gains
from raypipe.evaluation.metrics import by_dataset, require_figures, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.runs.directory import FORMAT, HISTORY_KEYS
from raypipe.runs.inputs import Inputs
from raypipe.runs.labels import label_run, metric_names
from raypipe.runs.tracking import Tracker
from raypipe.secrets import redact

_GAINS = ("pass_at_1", "em", "f1", "judged", "precision", "reliability")


class RunRecord:
    def __init__(
        self,
        inputs: Inputs,
        tracker: Tracker,
        job: str,
        about: Mapping[str, Any] | None = None,
        earlier_run_id: str | None = None,
    ) -> None:
        directory = self._directory = inputs.directory
        identities = inputs.identities()
        self._tracker = tracker
        self._started = time.monotonic()
        self._lines: dict[int, dict[str, float]] = {}
        self._first_predictions: dict[str, Sequence[Prediction]] = {}
        tracker.start(label_run(inputs.recipe, job, identities), earlier_run_id)
        self.summary: dict[str, Any] = {
            "format": FORMAT,
            "job": job,
            "status": "running",
            "steps": 0,
            "eval": [],
            "validation": [],
            "dropped": {},
            "inputs": identities,
            "dir": redact(directory.folder.location),
            "mlflow": {"uri": redact(tracker.uri), "run_id": tracker.run_id},
            "ray_name": f"raypipe-{tracker.run_id:.8}",  # of its actors, and in Prometheus
            **(about or {}),
        }
        self._save()

    def add_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self.summary["steps"] = step
        self.log(step, {**metrics, "time/elapsed_s": time.monotonic() - self._started})

    def add_evaluation(self, split: str, step: int, predictions: Sequence[Prediction]) -> dict[str, float]:
        self._directory.write_predictions(split, step, predictions)
        require_figures(predictions)
        figures = summarize(predictions)
        entry: dict[str, Any] = {"step": step, **figures}
        if len(datasets := by_dataset(predictions)) > 1:
            entry["datasets"] = {name: summarize(rows) for name, rows in datasets.items()}
        first = self._first_predictions.setdefault(split, predictions)
        gains = paired_gains(first, predictions) if first is not predictions else {}
        entry |= {f"{name}_gain": asdict(gains[name]) for name in _GAINS if name in gains}
        self.summary[HISTORY_KEYS[split]].append(entry)
        self.log(step, metric_names(split, entry))
        return figures

    def add_report(self, step: int, report: dict[str, Any]) -> None:
        self.summary["report"] = report
        self._tracker.attach("report.json", report)
        self.log(step, metric_names("test", report))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.setdefault(step, {"step": step}).update(metrics)
        self._directory.write_metrics(line for _, line in sorted(self._lines.items()))
        self._tracker.log(step, metrics)
        self._save()

    def close(self, status: str, error: str | None = None) -> None:
        self.summary["status"] = status
        if error is not None:
            self.summary["error"] = redact(error)
        self._tracker.end(status, self.summary.get("error"))
        self._save()

    def _save(self) -> None:
        self.summary["seconds"] = round(time.monotonic() - self._started, 1)
        self._directory.write_summary(self.summary)
