"""The record of a run in progress, kept the same in the run directory and in MLflow."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from raypipe.evaluation.history import history_entry
from raypipe.evaluation.metrics import require_results, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.flow.selection import SKIPS
from raypipe.launch.inputs import Inputs
from raypipe.launch.retention import best_step, steps_to_keep
from raypipe.reporting.collapse import ADVICE, CollapseWatch
from raypipe.reporting.labels import label_run, metric_names
from raypipe.reporting.traces import Trace
from raypipe.reporting.tracking import Tracker
from raypipe.reporting.viewing.html import render
from raypipe.reporting.viewing.pages import run_page
from raypipe.store.checkpoints import Checkpoint, committed_steps, remove_checkpoint, remove_uncommitted
from raypipe.store.directory import FORMAT, HISTORY_KEYS, REPORT
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact


class RunRecord:
    """The writer of a job's summary, metrics and evaluations, to its directory and to MLflow.

    With `earlier`, it continues the record of an earlier launch.
    """

    def __init__(
        self,
        inputs: Inputs,
        tracker: Tracker,
        job: str,
        about: Mapping[str, Any] | None = None,
        earlier: StoredRun | None = None,
    ) -> None:
        self._directory, self._recipe, self._tracker = inputs.directory, inputs.recipe, tracker
        self._metrics, self._held_out = inputs.task.metrics, inputs.held_out
        before = earlier.summary if earlier else {}
        identities = inputs.identities(before.get("inputs"))
        self._started = time.monotonic() - before.get("seconds", 0)
        self._lines: dict[int, dict[str, float]] = earlier.metrics() if earlier else {}
        self._watch, self._drops = CollapseWatch(), 0
        if earlier:
            with self._directory.writing():  # A full disk must be found before MLflow reopens the run.
                self._directory.write_summary(before)
        tracker.start(label_run(inputs.recipe, job, identities), before.get("mlflow", {}).get("run_id"))
        launches = before.get("launches", 0) + 1
        self.summary: dict[str, Any] = {
            "format": FORMAT,
            "job": job,
            "steps": 0,
            "eval": [],
            "validation": [],
            "dropped": {},
            "skipped": {},
            "warnings": [],
            "rollbacks": [],
            **{key: value for key, value in before.items() if key != "error"},
            "status": "running",
            "launches": launches,
            "inputs": identities,
            "dir": redact(inputs.directory.folder.location),
            # The prefix of the actors' names, and the run's label in Prometheus. Each launch has its own,
            # since what a killed launch left behind may still be shutting down.
            "ray_name": f"raypipe-{tracker.run_id:.8}" + (f"-{launches}" if launches > 1 else ""),
            **(about or {}),
        }
        with self._directory.writing():
            self._save()
            if earlier:
                self._write_metrics()

    def roll_back(self, checkpoint: Checkpoint | None, cause: str) -> range:
        """Discard all that was recorded after the checkpoint, or from step 0 on if there is none.

        Return the discarded steps. If the process crashes partway, the next call completes the rollback.
        """
        if not checkpoint and (saved := self.summary.get("last_checkpoint")):
            raise InputError(f"The checkpoint of step {saved} is gone. Put it back, or choose a new run.dir.")
        step, stage = (checkpoint.step, checkpoint.state()["flow"]["stage"]) if checkpoint else (None, None)
        if not (stage and stage["first_plateau_step"]):
            self.summary.pop("first_plateau_step", None)
        summary, last = self.summary, -1 if step is None else step
        if (reached := max(*self._lines, summary["steps"] or -1, last)) > last:
            summary["rollbacks"].append({"from": reached, "to": step, "cause": redact(cause)})
        for key in (*HISTORY_KEYS.values(), "warnings"):
            summary[key] = [entry for entry in summary[key] if entry["step"] <= last]
        summary["steps"], summary["last_checkpoint"] = step or 0, step
        self._lines = {each: line for each, line in self._lines.items() if each <= last}
        self._watch = CollapseWatch(line for each, line in sorted(self._lines.items()) if each)
        self._drops = 0
        self._save()
        self._write_metrics()
        self._directory.discard_after(last)
        remove_uncommitted(self._directory.checkpoints)
        self.fill_in()
        return range(last + 1, reached + 1)

    def fill_in(self) -> None:
        """Send MLflow whatever an outage or a crash kept from it."""
        for step, line in self._lines.items():
            known = {name: value for name, value in line.items() if name != "step" and value is not None}
            self._tracker.log(step, known)
        for warning in self.summary["warnings"]:
            self._tag_warning(**warning)
        if rollbacks := self.summary["rollbacks"]:
            spans = (f"{0 if each['to'] is None else each['to'] + 1}-{each['from']}" for each in rollbacks)
            self._tracker.tag("steps_rolled_back", ", ".join(dict.fromkeys(spans)))

    def add_step(self, step: int, metrics: Mapping[str, float]) -> list[str]:
        """Record a step's metrics, and return a warning for each new sign of collapse."""
        self.summary["steps"] = step
        signs = self._watch.add(metrics) if step else []
        for sign in signs:
            self.summary["warnings"].append({"step": step, "sign": sign})
            self._tag_warning(step, sign)
        self.log(step, {**metrics, "time/elapsed_s": time.monotonic() - self._started})
        return [ADVICE[sign] for sign in signs]

    def add_traces(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            self._tracker.trace(trace)

    def set_dropped(self, problems: Sequence[dict[str, Any]]) -> None:
        """Record all the dropped and skipped problems. Between two rollbacks, the list must only grow."""
        known, self._drops = self._drops, len(problems)
        new = problems[known:]
        self._directory.add_dropped(new) if known else self._directory.write_dropped(new)
        reasons = Counter(redact(each["reason"]) for each in new)
        skips = Counter({reason: reasons.pop(reason, 0) for reason in SKIPS})
        for key, counts in {"dropped": reasons, "skipped": skips}.items():
            self.summary[key] = dict(counts + Counter(self.summary[key] if known else ()))

    def predictions(self, split: str, step: int) -> list[Prediction] | None:
        """Return the predictions of a recorded evaluation, or None if there is none or they are damaged."""
        if all(entry["step"] != step for entry in self.summary[HISTORY_KEYS[split]]):
            return None
        return self._directory.read_predictions(split, step, len(self._held_out.get(split, ())))

    def add_evaluation(self, split: str, step: int, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Record an evaluation, with its gains over the split's first one, and return its metrics."""
        self._directory.write_predictions(split, step, predictions)
        require_results(predictions)
        history = self.summary[HISTORY_KEYS[split]]
        before = [each for each in history if each["step"] < step]
        first = self.predictions(split, before[0]["step"]) if before else None
        entry = history_entry(step, predictions, first, self._metrics)
        self.summary[HISTORY_KEYS[split]] = [*before, entry, *(e for e in history if e["step"] > step)]
        self.log(step, metric_names(split, entry))
        return summarize(predictions)

    def add_report(self, step: int, report: dict[str, Any]) -> None:
        self.summary["report"] = report
        self._tracker.attach("report.json", report)
        self.log(step, metric_names("test", report))

    def prune_checkpoints(self) -> None:
        """Remove the checkpoints that need not be kept, and note the best and the last in the summary."""
        steps = committed_steps(self._directory.checkpoints)
        for step in set(steps) - steps_to_keep(steps, self.summary, self._recipe):
            remove_checkpoint(self._directory.checkpoints, step)
        self.summary["best_checkpoint"] = best_step(steps, self.summary, self._recipe)
        self.summary["last_checkpoint"] = max(steps, default=None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.setdefault(step, {"step": step}).update(metrics)
        self._directory.add_metrics(self._lines[step])
        self._tracker.log(step, metrics)
        self._save()

    def close(self, status: str, error: str | None = None) -> None:
        """Record how the job ended, publish the report of an uninterrupted run, and end the MLflow run."""
        self.summary["status"] = status
        if error is not None:
            self.summary["error"] = redact(error)
        # Save first, since MLflow may be slow. It is still told if the disk is full.
        with suppress(OSError):
            self._save()
            self._directory.merge_parts()
        if self.summary["job"] == "train" and status != "interrupted":  # A stopped job has only seconds.
            self._publish_report()
        self._tracker.end(status, self.summary.get("error"))
        with suppress(OSError) if error else self._directory.writing():
            self._save()
            self._directory.merge_parts()

    def _publish_report(self) -> None:
        self.summary.pop("report_error", None)
        try:
            page = render(run_page(StoredRun(self._directory.folder.location)))
            self._tracker.attach(REPORT, page)
            self._directory.folder.write(REPORT, page.encode())
        except Exception as error:  # The report can be made again, and must not decide how the run ends.
            self.summary["report_error"] = redact(f"{type(error).__name__}: {error}")

    def _tag_warning(self, step: int, sign: str) -> None:
        self._tracker.tag(f"warning.{sign}", f"Step {step}: {ADVICE[sign]}")

    def _write_metrics(self) -> None:
        self._directory.write_metrics(line for _, line in sorted(self._lines.items()))

    def _save(self) -> None:
        tracker = self._tracker
        self.summary["mlflow"] = {
            "uri": redact(tracker.uri),
            "run_id": tracker.run_id,
            "is_behind": tracker.is_behind,
        }
        self.summary["seconds"] = round(time.monotonic() - self._started, 1)
        self._directory.write_summary(self.summary)
