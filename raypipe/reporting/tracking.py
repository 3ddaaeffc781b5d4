"""Logs one run to MLflow, and passes its metrics on to any mirrors."""

import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raypipe.config.recipe import TrackingConfig
from raypipe.reporting.labels import Label
from raypipe.reporting.mirrors import Mirror
from raypipe.reporting.mlflow_names import MlflowNames
from raypipe.reporting.mlflow_store import explained, find_run, open_experiment, store_uri
from raypipe.reporting.traces import Trace, send_trace
from raypipe.util.secrets import each_text, mask_keys, redact

_log = logging.getLogger(__name__)  # A program's own handlers bypass the streams that mask secrets.
_RETRY_S, _PATIENCE_S = 5, 30


class Tracker:
    """Logs a run to MLflow from a background thread, so that an outage delays nothing and loses nothing.

    Only connecting and creating a new run block the caller. Every other call is queued.

    MLflow cannot retract a value, so each metric keeps the first value that it was given for a step. Secrets
    are masked in all text that is sent.
    """

    def __init__(
        self, config: TrackingConfig, must_answer: bool = True, mirrors: Sequence[Mirror] = ()
    ) -> None:
        self.uri = store_uri(config)
        self.run_id: str | None = None
        self.is_behind = False
        self._config, self._mirrors = config, mirrors
        self._metric_name = MlflowNames()
        self._logged: dict[str, set[int]] = defaultdict(set)
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._successes = 0
        self._is_ending, self._has_ended = threading.Event(), threading.Event()
        if must_answer:
            with explained(self.uri):
                self._connect()

    def start(self, label: Label, earlier_id: str | None = None) -> None:
        """Create the MLflow run, or resume the run `earlier_id` if this store still has it."""
        self.run_id, name_of = earlier_id, MlflowNames(also_keep=".:")
        label = replace(label, params={name_of(key): value for key, value in label.params.items()})
        if earlier_id:
            self._calls.put(lambda: self._rejoin(label))
        else:
            with explained(self.uri):
                self._create(label)
        for mirror in self._mirrors:
            mirror.start(label, str(self.run_id))
        threading.Thread(target=self._work, daemon=True).start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        named = {self._metric_name(name): value for name, value in metrics.items()}
        self._calls.put(partial(self._send, step, named, int(time.time() * 1000)))
        for mirror in self._mirrors:
            mirror.log(step, named)

    def tag(self, name: str, value: str) -> None:
        self._calls.put(lambda: self._client.set_tag(self.run_id, name, redact(value)[-2000:]))

    def attach(self, name: str, content: dict[str, Any] | str) -> None:
        """Log a text or a JSON object as an artifact."""

        def send() -> None:
            log = self._client.log_text if isinstance(content, str) else self._client.log_dict
            log(self.run_id, each_text(mask_keys, content), name)

        self._try_once(name, send)

    def trace(self, trace: Trace) -> None:
        self._try_once("a trace", lambda: send_trace(self.uri, self._experiment, str(self.run_id), trace))

    def end(self, status: str, error: str | None) -> None:
        """Mark the run as ended, and wait for the queued calls for as long as the store keeps answering."""
        for mirror in self._mirrors:
            mirror.end(status)
        if error:
            self.tag("error", error)
        ending = {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
        self._calls.put(lambda: self._client.set_terminated(self.run_id, ending))
        self._calls.put(self._has_ended.set)
        self._is_ending.set()
        successes = -1
        while successes < (successes := self._successes) and not self._has_ended.wait(_PATIENCE_S):
            pass
        self.is_behind |= not self._has_ended.is_set()
        for mirror in self._mirrors:
            mirror.wait()

    def _try_once(self, what: str, call: Callable[[], object]) -> None:
        """Queue a call that is not retried.

        A store may keep artifacts and traces elsewhere or not at all, and they must not hold up the metrics.
        """

        def send() -> None:
            try:
                call()
            except Exception as error:
                _log.warning("MLflow did not take %s: %s", what, redact(str(error)))

        self._calls.put(send)

    def _connect(self) -> None:
        self._client, self._experiment = open_experiment(self._config)

    def _create(self, label: Label) -> None:
        from mlflow.entities import Param

        self.run_id = self._client.create_run(self._experiment, None, label.tags, label.name).info.run_id
        self._client.log_batch(self.run_id, params=[Param(key, _param(v)) for key, v in label.params.items()])

    def _rejoin(self, label: Label) -> None:
        """Reopen the earlier run and note the steps it already has, or create a run if it is gone."""
        self._connect()
        if (run := find_run(self._client, self.run_id)) is None:
            self._create(label)
            return
        for name in run.data.metrics:
            self._logged[name] = {each.step for each in self._client.get_metric_history(self.run_id, name)}
            self._successes += 1
        self._client.update_run(self.run_id, "RUNNING")
        if "error" in run.data.tags:
            self._client.delete_tag(self.run_id, "error")
        name_of = MlflowNames()
        for key, value in label.params.items():
            if run.data.params.get(key) != _param(value):  # A parameter cannot be changed.
                self._client.set_tag(self.run_id, f"changed.{name_of(key.replace('.', '/'))}", _param(value))

    def _send(self, step: int, metrics: Mapping[str, float], moment: int) -> None:
        from mlflow.entities import Metric

        new = [
            Metric(name, value, moment, step)
            for name, value in metrics.items()
            if step not in self._logged[name]
        ]
        if new:  # A retry is safe: the store keeps one of two values that are identical, even in timestamp.
            self._client.log_batch(self.run_id, metrics=new)
        for each in new:
            self._logged[each.key].add(step)

    def _work(self) -> None:
        """Make the queued calls in order. Retry each until it succeeds, but only once more after `end`."""
        while not self._has_ended.is_set():
            call = self._calls.get()
            while True:
                is_last_try = self._is_ending.is_set()
                if self._succeeds(call):
                    break
                if is_last_try:
                    self._has_ended.set()
                    return
                self._is_ending.wait(_RETRY_S)

    def _succeeds(self, call: Callable[[], object]) -> bool:
        """Make a call, and return False if it should be retried."""
        try:
            call()
        except Exception as error:  # Each kind of store raises errors of its own.
            if not self.is_behind:
                _log.warning("MLflow failed: %s", redact(str(error)))
            # Do not retry an invalid value, since the store would always refuse it.
            self.is_behind = getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE"
            return not self.is_behind
        self._successes += 1
        self.is_behind = False
        return True


def _param(value: object) -> str:
    return mask_keys(str(value))[:6000]
