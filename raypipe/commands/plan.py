"""Lists the resources that a recipe needs, and checks its data, hardware, storage and MLflow."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from raypipe.commands import capacity, memory
from raypipe.commands.host_memory import memory_warnings
from raypipe.config.recipe import Recipe
from raypipe.launch.earlier import has_records
from raypipe.launch.inputs import (
    check_learner_plugins,
    keep_earlier_rules,
    load_data,
    load_plugins,
    refuse_endpoint,
)
from raypipe.launch.layout import Layout, Role, lay_out, this_machine
from raypipe.launch.nodes import Cluster, lay_out_on
from raypipe.launch.nvidia import check_driver
from raypipe.launch.resuming import earlier_run, find_fork
from raypipe.launch.submitted import check_lasting
from raypipe.models.chat_template import template_of
from raypipe.models.checks import check_model
from raypipe.models.memory import Memory, ModelSize, model_size
from raypipe.problem import Problem
from raypipe.reporting.mirrors import check_mirrors
from raypipe.reporting.mlflow_store import check_store
from raypipe.store.checkpoints import committed_steps
from raypipe.store.directory import RunDirectory, run_location
from raypipe.store.stored import Damaged
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact
from raypipe.util.storage import Folder


def make_plan(recipe: Recipe, cluster: Cluster | None = None) -> dict[str, Any]:
    """Run every check, even after one fails, and list the roles.

    The plan is for `cluster`, or else for this machine, or else, if that is too small, for any cluster.
    A memory estimate that depends on a failed check is None.
    """
    checks: dict[str, dict[str, Any]] = {}

    def check(topic: str, run_check: Callable[[], str]) -> None:
        earlier = checks.get(topic)
        if earlier and not earlier["ok"]:
            return
        try:
            detail = f"{earlier['detail']}; {run_check()}" if earlier else run_check()
            checks[topic] = {"ok": True, "detail": redact(detail)}
        except InputError as error:
            checks[topic] = {"ok": False, "detail": str(error)}

    with suppress(InputError):  # The check of storage reports a run.dir that cannot be read.
        recipe = keep_earlier_rules(recipe)
    layout, cluster, warnings = _lay_out(recipe, cluster)
    recipe, services = layout.recipe, make_task(layout.recipe).services()
    check("model", partial(_model, recipe))
    problems: list[Problem] = []

    def read_data() -> str:
        splits, _ = load_data(recipe)
        problems.extend(problem for split in splits.values() for problem in split)
        return ", ".join(f"{len(each):,} {split}" for split, each in splits.items()) + " problems"

    check("data", read_data)
    if recipe.plugins():
        check("tools", partial(_plugins, recipe))
    needs: dict[str, Memory] = {}

    def measure(section: str) -> str:
        detail = services[section].check()
        needs[section] = services[section].memory()
        return detail

    for section, service in services.items():
        check(service.topic, partial(measure, section))
    check("storage", partial(_storage, recipe))
    check("mlflow", partial(check_store, recipe.tracking))
    if recipe.tracking.mirrors:
        check("mirrors", partial(check_mirrors, recipe.tracking))

    model = model_size(recipe.model) if checks["model"]["ok"] else None
    if all(each["ok"] for topic, each in checks.items() if topic not in ("storage", "mlflow", "mirrors")):
        try:
            warnings += make_task(recipe).warnings(problems)
        except InputError as error:  # An agent or an environment has failed its trial.
            checks["tools"] = {"ok": False, "detail": str(error)}
    if any(role.gpus for role in layout.roles):
        check("gpus", partial(_gpus, layout, model, cluster, warnings))
    if model:
        check("weights", partial(_object_store, layout, model, cluster, warnings))
    if model and cluster and cluster.is_local and needs.keys() == services.keys():
        warnings += memory_warnings(layout)
    return {
        "ok": all(each["ok"] for each in checks.values()),
        "device": recipe.model.device,
        "engine": recipe.generator.engine,
        "gpus": round(sum(role.min_workers * role.gpus for role in layout.roles), 2),
        "division": layout.division,
        "roles": [
            _role(layout.generator, memory.generator_memory(recipe, model) if model else None),
            _role(layout.learner, memory.learner_memory(recipe, model) if model else None),
            *(_role(role, needs.get(section)) for section, role in layout.served.items()),
            _role(
                Role("driver", 1, 1, cpus=0, gpus=0), memory.driver_memory(recipe, model) if model else None
            ),
        ],
        "checks": checks,
        "warnings": warnings,
    }


def _lay_out(recipe: Recipe, cluster: Cluster | None) -> tuple[Layout, Cluster | None, list[str]]:
    """Return the layout, the cluster that it is for if that is known, and any warning about it."""
    if cluster:
        return lay_out_on(recipe, cluster), cluster, []
    here = Cluster([this_machine()], is_local=True)
    gpus, warnings = here.resources["GPU"], []
    if not (recipe.cluster.divide and (recipe.cluster.gpus or 0) > gpus):
        try:
            return lay_out_on(recipe, here), here, []
        except InputError as error:
            warnings = [f"This plan is for a larger cluster. On this machine: {error}"] if gpus else []
    return lay_out(recipe, here.resources, can_grow=True), None, warnings


def _gpus(layout: Layout, model: ModelSize | None, cluster: Cluster | None, warnings: list[str]) -> str:
    driver = check_driver() if cluster and cluster.nodes[0].get("GPU") else None
    warnings += capacity.gpu_warnings(layout, model, cluster) if model else []
    return driver or "no NVIDIA driver was checked here; each learner worker checks that of its node"


def _object_store(layout: Layout, model: ModelSize, cluster: Cluster | None, warnings: list[str]) -> str:
    if cluster and cluster.is_local:
        store = {capacity.OBJECT_STORE: capacity.private_store_bytes(layout.recipe, model)}
        cluster = Cluster([cluster.resources | store], is_local=True)
    detail = capacity.check_object_store(layout, model, cluster)
    warnings += capacity.store_warnings(layout, model, cluster)
    return detail


def _role(role: Role, need: Memory | None) -> dict[str, Any]:
    return {
        "role": role.name,
        "workers": role.min_workers,
        "max_workers": role.max_workers,
        "cpus": role.cpus,
        "gpus": role.gpus,
        "memory_gb": need and round(need.host / 1e9, 1),
        "gpu_memory_gb": need and round(need.each_gpu / 1e9, 1),
    }


def _model(recipe: Recipe) -> str:
    refuse_endpoint(recipe)
    check_model(recipe.model.name, recipe.env.max_context_tokens, recipe.generator.tensor_parallel)
    template_of(recipe.model)
    make_task(recipe).check_template()
    size = model_size(recipe.model)
    return f"{recipe.model.name}: {size.parameters:,} parameters, {size.trained:,} trained; {_paths(recipe)}"


def _paths(recipe: Recipe) -> str:
    """Return how the learner and the engine will run the model, as found by running its miniature."""
    from raypipe.engines.backend_choice import describe_backend  # These import torch, which is slow.
    from raypipe.learning.scorer import expected_shortcuts
    from raypipe.models.loading import load_meta_model
    from raypipe.models.miniature import miniature

    model = load_meta_model(recipe.model, recipe.env.max_context_tokens)
    learner = expected_shortcuts(model, recipe.model.device, recipe.learner.attention).describe()
    learner += "" if miniature(model) else ", if a trial at the start confirms it"
    is_torch = recipe.generator.engine == "torch"
    return f"the learner {learner}" + (f"; the torch engine {describe_backend(model)}" if is_torch else "")


def _plugins(recipe: Recipe) -> str:
    load_plugins(recipe)
    check_learner_plugins(recipe)
    return "the plug-ins load"


def _storage(recipe: Recipe) -> str:
    check_lasting(recipe)
    location = run_location(recipe.run)
    try:
        Folder(location).try_writing()
    except OSError as error:
        raise InputError(f"Cannot write to run.dir {location}: {error}") from None
    if has_records(location):
        with suppress(Damaged, KeyError):
            if earlier := earlier_run(location):
                return f"{location} holds a run of {earlier.summary['steps']} steps, to go on from"
        damage = f"summary.json of {location} is damaged or missing"
        if not (steps := committed_steps(RunDirectory(location).checkpoints)):
            raise InputError(f"{damage}. There is no checkpoint to go on from, so choose a new run.dir.")
        return f"{damage}, so train will make it again, and go on from step {steps[-1]}"
    find_fork(recipe.run)
    return f"{location} can be written"
