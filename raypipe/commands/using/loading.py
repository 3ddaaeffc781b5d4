"""Resolves a command's arguments to an agent, and checks it before anything slow starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raypipe.config.loading import make_recipe, merge, split_task
from raypipe.config.mix import require_one_task
from raypipe.config.recipe import Recipe
from raypipe.launch.agent_settings import agent_values, has_data, model_values
from raypipe.launch.inputs import check_models
from raypipe.launch.layout import lay_out, this_machine
from raypipe.launch.portable import portable
from raypipe.store.checkpoints import Checkpoint
from raypipe.store.directory import RunDirectory
from raypipe.store.stored import find_weights
from raypipe.tasks.families import make_task

# Overrides a training run's scale and hardware, which need not match this machine's.
_ONE_WORKER = {
    "generator": {"workers": 1, "max_workers": None, "tensor_parallel": 1, "engine": "auto"},
    "cluster": {"gpus": None},
}
IN_THIS_PROCESS = "generator={engine: torch, tensor_parallel: 1}"  # the override that answers without Ray
_NO_JUDGE = {"llm_judge": None, "boundary": None}


@dataclass(frozen=True)
class Chosen:
    """The recipe and the weights of the agent to run."""

    recipe: Recipe  # with paths that are valid in any process
    checkpoint: Checkpoint | None  # If None, the model's own weights on disk are used.

    def warnings(self) -> list[str]:
        """Return what the agent's services warn of, such as an index that should be built again."""
        services = make_task(self.recipe).services(trains=False).values()
        return [warning for service in services for warning in service.warnings()]

    def on_this_machine(self) -> "Chosen":
        """Return the agent with its device and engine chosen for this machine."""
        return replace(self, recipe=lay_out(self.recipe, this_machine(), can_grow=False, trains=False).recipe)


def choose_agent(
    model: str, recipe: str | None, corpus: str | None, overrides: Sequence[str], is_local: bool = True
) -> Chosen:
    """Return the agent that `model` names, with its recipe adapted for answering, and nothing to score it."""
    run, checkpoint = find_weights(model)
    task, overrides = split_task(overrides)
    values = agent_values(model, run, recipe, corpus, task)
    if not has_data(values):  # A recipe must name some data, so give a placeholder for the user's questions.
        values = merge(values, {"data": {"train": ["asked"]}})
    if run:
        values = merge(values, {"model": {"device": "auto"}} | ({} if recipe else _ONE_WORKER))
    if isinstance(retriever := values.get("retriever"), dict) and retriever.get("gpus"):
        values = merge(values, {"retriever": {"gpus": 0}})
    if isinstance(reward := values.get("reward"), dict) and reward.get("metric") in ("judged", "math"):
        values = merge(values, {"reward": {"metric": "em"}})
    values = merge(values, {"eval": {"reward": False}})
    settled = make_recipe(values | _NO_JUDGE, overrides, "The agent's recipe")
    require_one_task(settled.members)
    check_models(settled, is_local, trains=False)
    return Chosen(portable(settled, RunDirectory(".")), checkpoint)


def choose_model(model: str, overrides: Sequence[str]) -> Chosen:
    """Return the model that `model` names, with no tools and no task, to run on this machine."""
    run, checkpoint = find_weights(model)
    serving = {"model": {"device": "auto"}, "run": {"deterministic": False}}
    values = merge(model_values(model, run), _ONE_WORKER | serving)
    settled = make_recipe(values | {"data": {"train": ["asked"]}}, overrides, "The model's settings")
    check_models(settled, is_local=True, trains=False)
    return Chosen(portable(settled, RunDirectory(".")), checkpoint).on_this_machine()
