"""One run in MLflow."""

import logging
import os
import queue
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from raypipe.config.recipe import TrackingConfig
from raypipe.errors import InputError
from raypipe.runs.labels import Label
from raypipe.secrets import redact
from raypipe.storage import Folder, home

_log = logging.getLogger(__name__)
_RETRY_S, _PATIENCE_S = 5, 30
_OPENS_ON_TRAINING_RUNS = {"mlflow.experimentKind": "custom_model_development"}  # And not on traces.


def chosen_uri(config: TrackingConfig) -> str | None:
    return config.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


def check_store(config: TrackingConfig) -> str:
    """Says where runs would be tracked. A store that does not exist yet is not created."""
    uri = chosen_uri(config) or _local_uri()
    with _explained(uri):
        if uri.startswith("sqlite:///") and not (file := Path(uri.removeprefix("sqlite:///"))).exists():
            Folder(str(file.parent)).try_writing()
            return f"{uri} can be created"
        _find_experiment(_client(uri), config.experiment)
    return f"{uri} answers"


def _local_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def _client(uri: str) -> Any:
    # MLflow reads these on import. Its own retries would take minutes.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    from mlflow import MlflowClient

    return MlflowClient(uri)


def _find_experiment(client: Any, name: str) -> str | None:
    found = client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "deleted":
        raise InputError(f"The MLflow experiment {name} is deleted. Set another tracking.experiment.")
    return found and found.experiment_id


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each kind of store raises errors of its own.
        raise InputError(redact(f"Cannot use MLflow at {uri}. Check tracking.uri. ({error})")) from None


class Tracker:
    """All calls but the first wait in line for a thread, so an outage delays nothing and loses nothing.

    MLflow cannot take a value back, so each name keeps the first that it was given for a step.
    """

    def __init__(self, config: TrackingConfig, must_answer: bool = True) -> None:
        self.uri = chosen_uri(config) or _local_uri()
        self.run_id: str | None = None
        self.is_behind = False
        self._config = config
        self._logged: dict[str, set[int]] = defaultdict(set)
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._answers = 0
        self._is_ending, self._has_ended = threading.Event(), threading.Event()
        if must_answer:
            with _explained(self.uri):
                self._connect()

    def start(self, label: Label, earlier_id: str | None = None) -> None:
        """Goes on with the earlier run, if this store still has it."""
        self.run_id = earlier_id
        if earlier_id:
            self._calls.put(lambda: self._rejoin(label))
        else:
            with _explained(self.uri):
                self._create(label)
        threading.Thread(target=self._work, daemon=True).start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        named = {_metric_name(name): value for name, value in metrics.items()}
        self._calls.put(partial(self._send, step, named, int(time.time() * 1000)))

    def tag(self, name: str, value: str) -> None:
        self._calls.put(lambda: self._client.set_tag(self.run_id, name, value[-2000:]))

    def attach(self, name: str, content: dict[str, Any] | str) -> None:
        def send() -> None:
            log = self._client.log_text if isinstance(content, str) else self._client.log_dict
            try:
                log(self.run_id, content, name)
            except Exception as error:  # Artifacts are kept elsewhere, and must not hold the metrics up.
                _log.warning("MLflow did not take %s: %s", name, redact(str(error)))

        self._calls.put(send)

    def end(self, status: str, error: str | None) -> None:
        """Waits for as long as the store keeps answering."""
        if error:
            self.tag("error", error)
        ending = {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
        self._calls.put(lambda: self._client.set_terminated(self.run_id, ending))
        self._calls.put(self._has_ended.set)
        self._is_ending.set()
        answers = -1
        while answers < (answers := self._answers) and not self._has_ended.wait(_PATIENCE_S):
            pass
        self.is_behind |= not self._has_ended.is_set()

    def _connect(self) -> None:
        home().mkdir(parents=True, exist_ok=True)
        with FileLock(home() / "mlflow.lock"):  # Two runs must not both create the tables or the experiment.
            self._client, name = _client(self.uri), self._config.experiment
            artifacts = None if chosen_uri(self._config) else (home() / "artifacts").as_uri()
            self._experiment = _find_experiment(self._client, name) or self._client.create_experiment(
                name, artifacts, _OPENS_ON_TRAINING_RUNS
            )

    def _create(self, label: Label) -> None:
        from mlflow.entities import Param

        self.run_id = self._client.create_run(self._experiment, None, label.tags, label.name).info.run_id
        self._client.log_batch(self.run_id, params=[Param(key, _param(v)) for key, v in label.params.items()])

    def _rejoin(self, label: Label) -> None:
        self._connect()
        try:
            run = self._client.get_run(self.run_id)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            run = None
        if run is None or run.info.lifecycle_stage == "deleted":
            self._create(label)
            return
        for name in run.data.metrics:
            self._logged[name] = {each.step for each in self._client.get_metric_history(self.run_id, name)}
            self._answers += 1
        self._client.update_run(self.run_id, "RUNNING")
        if "error" in run.data.tags:
            self._client.delete_tag(self.run_id, "error")
        for key, value in label.params.items():
            if run.data.params.get(key) != _param(value):  # A parameter cannot be changed.
                self._client.set_tag(
                    self.run_id, f"changed.{_metric_name(key.replace('.', '/'))}", _param(value)
                )

    def _send(self, step: int, metrics: Mapping[str, float], moment: int) -> None:
        from mlflow.entities import Metric

        new = [
            Metric(name, value, moment, step)
            for name, value in metrics.items()
            if step not in self._logged[name]
        ]
        if new:  # If it arrives twice, the store keeps one: they agree in all, even the time.
            self._client.log_batch(self.run_id, metrics=new)
        for each in new:
            self._logged[each.key].add(step)

    def _work(self) -> None:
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
        try:
            call()
        except Exception as error:  # Each kind of store raises errors of its own.
            if not self.is_behind:
                _log.warning("MLflow failed: %s", redact(str(error)))
            # What it refuses, it would refuse for ever.
            self.is_behind = getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE"
            return not self.is_behind
        self._answers += 1
        self.is_behind = False
        return True


def _param(value: object) -> str:
    return str(value)[:6000]


def _metric_name(name: str) -> str:
    """Part of it may be the name of a user's file, and MLflow would refuse the whole batch."""
    return re.sub(r"[^\w/ -]", "_", name, flags=re.ASCII)[:250]
