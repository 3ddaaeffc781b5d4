"""Registers an exported model in MLflow's model registry."""

import tempfile
from pathlib import Path
from typing import Any

from raypipe.config.recipe import TrackingConfig
from raypipe.reporting.mlflow_store import (
    explained,
    find_run,
    open_experiment,
    registry_uri,
    store_uri,
    unless_missing,
)
from raypipe.util.errors import InputError

_LOADER = "raypipe.commands.using.pyfunc"


def check_registration(config: TrackingConfig, name: str) -> None:
    """Raise InputError if the store does not answer, or if its registry refuses this name for a model."""
    uri = store_uri(config)
    if _is_unity_catalog(uri) and name.count(".") != 2:
        raise InputError(
            f"In Unity Catalog a model is named CATALOG.SCHEMA.NAME, so --register cannot be {name}. "
            "To use the workspace's older registry, set MLFLOW_REGISTRY_URI=databricks."
        )
    with explained(uri):
        client, _ = open_experiment(config)
        try:
            unless_missing(client.get_registered_model, name)  # A registry checks the name on a look-up too.
        except Exception as error:
            if getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":
                raise
            raise InputError(f"MLflow refuses the name in --register. ({error})") from None


def register_model(config: TrackingConfig, name: str, folder: Path, run_id: str | None, step: int) -> int:
    """Upload the folder as a registered model, and return its version.

    The version is linked to the run `run_id`, if this store has that run.
    """
    with explained(uri := store_uri(config)):
        client, experiment = open_experiment(config)
        # The name is taken first, so that a refusal leaves no upload behind.
        if not unless_missing(client.get_registered_model, name):
            client.create_registered_model(name)
        if not find_run(client, run_id):  # With no run, MLflow looks for the model in its default store.
            run_id = client.create_run(experiment, None, {"job": "export"}, f"{name} (export)").info.run_id
            client.set_terminated(run_id)
        model = client.create_logged_model(experiment, f"step-{step}", run_id)
        client.log_model_artifacts(model.model_id, str(folder))
        _log_flavor(client, model.model_id)
        client.finalize_logged_model(model.model_id, "READY")
        # Unity Catalog's client would look the id up in MLflow's default store, which may not be ours.
        model_id = None if _is_unity_catalog(uri) else model.model_id
        made = client.create_model_version(
            name, model.artifact_location, run_id, {"step": step}, model_id=model_id
        )
        return int(made.version)


def _is_unity_catalog(uri: str) -> bool:
    return registry_uri(uri).startswith("databricks-uc")


def _log_flavor(client: Any, model_id: str) -> None:
    """Add the MLmodel file, which tells `mlflow.pyfunc` how to load the agent and that it maps text to text.

    It lists no requirements, or MLflow would install whatever an index has under the name raypipe.
    """
    from mlflow.models import Model, ModelSignature
    from mlflow.pyfunc import add_to_model
    from mlflow.types import ColSpec, Schema

    text = Schema([ColSpec("string")])
    model = Model(signature=ModelSignature(text, text), model_id=model_id)
    # MLflow lets a user set only the keys that are stored here.
    add_to_model(model, _LOADER, model_config={"recipe": None, "corpus": None, "overrides": []})
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/MLmodel")
        client.log_model_artifacts(model_id, scratch)
