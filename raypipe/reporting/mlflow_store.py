"""Finding and opening an MLflow store."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from raypipe.config.recipe import TrackingConfig
from raypipe.util.errors import InputError
from raypipe.util.storage import Folder, home

# Makes MLflow's UI open the experiment on its training runs, and not on its traces.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


def chosen_uri(config: TrackingConfig) -> str | None:
    """Return the URI that the recipe or the environment sets, if either does."""
    return config.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


def store_of_a_run(config: TrackingConfig, used: str) -> TrackingConfig:
    """Return a stored recipe's tracking settings, with a URI that is usable here.

    `used` is the URI that the run was tracked at, which may have been on another machine.
    """
    if config.uri and "***" not in config.uri:
        return config
    is_gone = (file := _sqlite_file(used)) and not file.exists()
    uri = os.environ.get("MLFLOW_TRACKING_URI") or (None if is_gone else used or None)
    if uri and "***" in uri:
        raise InputError(f"The password of {uri} was not stored. Set tracking.uri or MLFLOW_TRACKING_URI.")
    return config.model_copy(update={"uri": uri})


def check_store(config: TrackingConfig) -> str:
    """Check the store, and return a line that says where runs would be tracked. A new one is not created."""
    uri, experiment = store_uri(config), _experiment_name(config)
    with explained(uri):
        if (file := _sqlite_file(uri)) and not file.exists():
            Folder(str(file.parent)).try_writing()
            return f"{uri} can be created"
        _find_experiment(_client(uri), experiment)
    return f"{uri} answers"


def find_run(client: Any, run_id: str | None) -> Any:
    """Return the MLflow run, or None if it is missing or deleted."""
    run = run_id and unless_missing(client.get_run, run_id)
    return run if run and run.info.lifecycle_stage != "deleted" else None


def unless_missing(get: Callable[[str], Any], name: str) -> Any:
    """Return `get(name)`, or None if the store has no such thing."""
    try:
        return get(name)
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def store_uri(config: TrackingConfig) -> str:
    """Return the chosen URI, or else that of a SQLite file in raypipe's home folder."""
    return chosen_uri(config) or f"sqlite:///{home() / 'mlflow.db'}"


def registry_uri(uri: str) -> str:
    """Return a store's model registry. For Databricks that is Unity Catalog, as in MLflow."""
    default = uri.replace("databricks", "databricks-uc", 1) if is_databricks(uri) else uri
    return os.environ.get("MLFLOW_REGISTRY_URI") or default


def _experiment_name(config: TrackingConfig) -> str:
    if is_databricks(store_uri(config)) and not config.experiment.startswith("/"):
        raise InputError(
            "On Databricks, an experiment's name is a path in the workspace. "
            f"Set tracking.experiment=/Users/YOUR_LOGIN/{config.experiment}"
        )
    return config.experiment


def is_databricks(uri: str) -> bool:
    return uri.partition("://")[0] == "databricks"


def _client(uri: str) -> Any:
    # MLflow reads these on import. Its own retries would take minutes.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    from mlflow import MlflowClient

    return MlflowClient(uri, registry_uri(uri))


def _find_experiment(client: Any, name: str) -> str | None:
    found = client.get_experiment_by_name(name)
    if found and found.lifecycle_stage == "deleted":
        raise InputError(f"The MLflow experiment {name} is deleted. Set another tracking.experiment.")
    return found and found.experiment_id


def open_experiment(config: TrackingConfig) -> tuple[Any, str]:
    """Return an MLflow client and the experiment's id. Create the experiment if it is new."""
    uri, name = store_uri(config), _experiment_name(config)
    home().mkdir(parents=True, exist_ok=True)
    with FileLock(home() / "mlflow.lock"):  # Two runs must not both create the tables or the experiment.
        client, artifacts = _client(uri), _artifacts_beside(uri)
        return client, _find_experiment(client, name) or client.create_experiment(
            name, artifacts, _EXPERIMENT_TAGS
        )


def _artifacts_beside(uri: str) -> str | None:
    """Return an artifact folder next to a SQLite store's file, or None for any other store.

    MLflow's default is the working directory, which disappears when a Ray job ends.
    """
    file = _sqlite_file(uri)
    return file.absolute().with_name("artifacts").as_uri() if file else None


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///").partition("?")[0]) if uri.startswith("sqlite:///") else None


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Turn any error from the store into an InputError that names its URI."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each kind of store raises errors of its own.
        advice = "Check tracking.uri."
        if "out-of-date database schema" in str(error):  # MLflow says this of a newer schema too.
            advice = "If a newer MLflow has used it, upgrade MLflow here too, or change tracking.uri."
        raise InputError(f"Cannot use MLflow at {uri}. {advice} ({error})") from None
