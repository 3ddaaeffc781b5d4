"""One run in MLflow."""

import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from raypipe.config.recipe import TrackingConfig
from raypipe.errors import InputError
from raypipe.runs.labels import Label
from raypipe.secrets import redact
from raypipe.storage import Folder, home

_log = logging.getLogger(__name__)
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
    # MLflow reads these on import. Its own retries would hold up every step for minutes.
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
    """A store that cannot be reached stops a run from starting, but not from going on."""

    def __init__(self, config: TrackingConfig) -> None:
        given, name = chosen_uri(config), config.experiment
        self.uri = given or _local_uri()
        self.run_id: str | None = None
        with _explained(self.uri):
            home().mkdir(parents=True, exist_ok=True)
            with FileLock(
                home() / "mlflow.lock"
            ):  # Two runs must not both create the tables or the experiment.
                self._client = _client(self.uri)
                artifacts = None if given else (home() / "artifacts").as_uri()
                self._experiment = _find_experiment(self._client, name) or self._client.create_experiment(
                    name, artifacts, _OPENS_ON_TRAINING_RUNS
                )

    def start(self, label: Label, earlier_id: str | None = None) -> None:
        """Goes on with the earlier run, if this store still has it."""
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        with suppress(MlflowException):
            if earlier_id:
                self._client.update_run(earlier_id, "RUNNING")
                self.run_id = earlier_id
                return
        self.run_id = self._client.create_run(self._experiment, None, label.tags, label.name).info.run_id
        params = [Param(key, str(value)[:6000]) for key, value in label.params.items()]
        self._client.log_batch(self.run_id, params=params)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        named = [Metric(_metric_name(name), value, now, step) for name, value in metrics.items()]
        self._try("log_batch", metrics=named)

    def attach(self, name: str, content: dict[str, Any]) -> None:
        self._try("log_dict", content, name)

    def end(self, status: str, error: str | None) -> None:
        if error:
            self._try("set_tag", "error", error[-2000:])
        self._try("set_terminated", {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED"))

    def _try(self, method: str, *arguments: Any, **options: Any) -> None:
        try:
            getattr(self._client, method)(self.run_id, *arguments, **options)
        except Exception as error:
            _log.warning("MLflow's %s failed: %s", method, redact(str(error)))


def _metric_name(name: str) -> str:
    """Part of it may be the name of a user's file, and MLflow would refuse the whole batch."""
    return re.sub(r"[^\w/ -]", "_", name, flags=re.ASCII)[:250]
