"""The names, tags and parameters that identify and group runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raypipe.config.method import RandomExpansionConfig, ThompsonConfig
from raypipe.config.plugin import PluginConfig
from raypipe.config.recipe import Recipe, TrackingConfig
from raypipe.models.chat_template import template_of
from raypipe.store.directory import public_values
from raypipe.util import fingerprints

_INCIDENTAL = ("run.seed", "run.name", "run.dir", *(f"tracking.{key}" for key in TrackingConfig.model_fields))
_TEMPLATE = "model.chat_template"


@dataclass(frozen=True)
class Label:
    """A run's name, tags and parameters in MLflow."""

    name: str
    tags: dict[str, str]
    params: dict[str, Any]


def flat_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, under dotted keys."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flat_values(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def settings(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe values that all seeds of one experiment share, under dotted keys."""
    values = flat_values(public_values(recipe))
    shared = {key: value for key, value in values if key not in _INCIDENTAL and value is not None}
    if recipe.selection.kind == "all":  # The default, which chooses nothing.
        del shared["selection.kind"]
    if _TEMPLATE in shared:  # Each run has its own copy, so the path differs where the text does not.
        shared[_TEMPLATE] = fingerprints.of_value(template_of(recipe.model), digits=8)
    return shared


def label_run(recipe: Recipe, job: str, identities: Mapping[str, str]) -> Label:
    """Return a run's label. `identities` has a fingerprint for each of its inputs."""
    run = recipe.run
    tags = {
        "job": job,
        "method": method_name(recipe),
        "group": f"{run.name}-{fingerprints.of_value(settings(recipe), digits=6)}",
        **{f"inputs.{name}": identity for name, identity in identities.items()},
    }
    name = f"{run.name} seed {run.seed}" + ("" if job == "train" else f" ({job})")
    return Label(name, tags, dict(flat_values(public_values(recipe))))


def metric_names(split: str, evaluation: Mapping[str, Any]) -> dict[str, float]:
    """Return an evaluation's numbers under their MLflow names.

    MLflow groups charts into sections by everything before a name's last slash.
    """
    sections = {split: evaluation}
    if len(datasets := evaluation.get("datasets", {})) > 1:
        sections |= {f"{split}/{name}": metrics for name, metrics in datasets.items()}
        sections[f"{split}_average"] = evaluation.get("average", {})
    return {
        f"{section}/{name}": value
        for section, metrics in sections.items()
        for name, value in metrics.items()
        if isinstance(value, int | float) and name != "step"
    }


def method_name(recipe: Recipe) -> str:
    """Return the name of the recipe's method, such as GRPO, Tree-GRPO, BAPO or TGPR."""
    if recipe.model.endpoint:  # Nothing was trained.
        return "endpoint"
    expansion = recipe.expansion
    if isinstance(expansion, PluginConfig) or isinstance(recipe.advantage, PluginConfig):
        return "plug-in"
    if isinstance(expansion, ThompsonConfig):
        return "TGPR" if expansion.selection == "thompson" else f"TGPR ({expansion.selection})"
    branches = isinstance(expansion, RandomExpansionConfig) and expansion.rounds > 0
    is_dr_grpo = not recipe.scale_advantage and recipe.loss.average == "constant"
    names = {"gspo": "GSPO", "cispo": "CISPO", "ppo": "Dr. GRPO" if is_dr_grpo else "GRPO"}
    if recipe.loss.kind == "plugin":
        return "plug-in"
    name = ("Tree-" if branches else "") + ("BAPO" if recipe.boundary else names[recipe.loss.kind])
    return f"{name} (forks by outcome)" if expansion.kind == "outcome" else name
