"""The settings that a model acts under: its run's, those that were exported with it, or a recipe's."""

import sys
from pathlib import PurePosixPath
from typing import Any

import yaml

from raypipe.config.loading import make_recipe, merge, read_recipe
from raypipe.config.mix import member_values, only_member
from raypipe.config.recipe import Recipe, as_stored, family_defaults
from raypipe.config.search import IndexConfig
from raypipe.models.hub import AGENT_SETTINGS, fetch_files, fetch_model
from raypipe.store.directory import public_values
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError
from raypipe.util.secrets import has_masked_uri

# The sections that say which run the weights are from, so that `compare` can tell it from other runs.
_TRAINING_SECTIONS = (
    "run",
    "model",
    "selection",
    "expansion",
    "reward",
    "boundary",
    "advantage",
    "scale_advantage",
    "flow",
    "learner",
    "loss",
    "warm_start",
)
_MODEL_KEYS = ("max_action_tokens", "max_context_tokens", "think")  # of `env`
_EXPORTED_SECTIONS = ("data", "env", "reward", "matching", "retriever", "sandbox", "tools", "eval")


def agent_values(
    model: str,
    run: StoredRun | None,
    recipe: str | None,
    corpus: str | None,
    task: str | None = None,
    needs_weights: bool = True,
) -> dict[str, Any]:
    """Return the recipe values that a model acts under: from `recipe`, its run, or its exported settings.

    `run` is the run that `model` names, if it names one. `task` chooses one member of a mix.
    """
    values = read_recipe(recipe) if recipe else run.values if run else _read_exported(model, needs_weights)
    if run:
        has_mix = member_values(values) or member_values(run.values)
        left = ("reward", "boundary", "warm_start") if has_mix else ()  # A mix has these for each task.
        values = values | {key: run.values.get(key) for key in _TRAINING_SECTIONS if key not in left}
        if not recipe and "***" in (run.recipe.tracking.uri or ""):
            values = merge(values, {"tracking": {"uri": None}})  # Its password was not stored.
    else:
        name = PurePosixPath(model).name or "model"
        values = merge(values, {"model": {"name": model, "lora": None}, "run": {"name": name}})
    if task:
        values = only_member(values, task)
    if corpus and "index" in values.get("retriever", {}):
        values = values | {"retriever": values["retriever"] | {"index": None}}
        if not recipe:  # A new corpus is indexed by today's rules.
            values["retriever"].pop("version", None)
    return merge(values, {"data": {"corpus": corpus}}) if corpus else values


def model_values(model: str, run: StoredRun | None) -> dict[str, Any]:
    """Return recipe values for a model alone: its template and limits, and none of its agent's code."""
    exported = None if run else fetch_model(model) / AGENT_SETTINGS
    values = run.values if run else read_recipe(str(exported)) if exported and exported.is_file() else {}
    envs = [each.get("env", {}) for each in member_values(values).values() or [values]]
    env = {key: max(found) for key in _MODEL_KEYS if (found := [each[key] for each in envs if key in each])}
    if run:
        return {key: values[key] for key in ("run", "model", "generator")} | {"env": env | {"kind": "chat"}}
    arguments = values.get("model", {}).get("chat_template_kwargs", {})
    return {
        "run": {"name": PurePosixPath(model).name or "model"},
        "model": {"name": model, "chat_template_kwargs": arguments},
        "generator": {
            key: each for key, each in values.get("generator", {}).items() if key == "cache_tokens"
        },
        "env": env | {"kind": "chat"},
    }


def has_data(values: dict[str, Any]) -> bool:
    """Return whether the `data` section sets any key besides the corpus. A mix's tasks have their own."""
    if member_values(values):
        return True
    data = merge(family_defaults(values), values).get("data")
    return isinstance(data, dict) and any(value is not None for key, value in data.items() if key != "corpus")


def warn_of_masked_prompt(recipe: Recipe) -> None:
    """Print a warning if the instructions are those that the first release stored, with a part masked."""
    if has_masked_uri(getattr(recipe.env, "instructions", None) or ""):
        print(
            "Warning: env.instructions hold ***, where an earlier release masked a part of a URL. "
            "Give that key again, to use the prompt that the model was trained on.",
            file=sys.stderr,
        )


def settings_to_export(recipe: Recipe) -> str:
    """Return the agent's settings as YAML: a recipe that lacks only its model's name."""
    values = public_values(recipe)
    kept = {section: values[section] for section in _EXPORTED_SECTIONS}
    members = member_values(kept)
    for member in members.values():
        del member["expansion"], member["warm_start"]
    for each, sections in zip((recipe, *recipe.members.values()), (kept, *members.values()), strict=True):
        if each.is_judged or each.reward.kind in ("plugin", "learned"):
            # The reward needs a judge or a file, which stay behind. Its stand-in must not be reported as it.
            sections["reward"] = {"kind": each.env.rewards[0]}
            kept["eval"] = kept["eval"] | {"reward": False}
    kept["generator"] = {"cache_tokens": recipe.generator.cache_tokens}
    if arguments := values["model"]["chat_template_kwargs"]:  # The template itself is in the tokenizer.
        kept["model"] = {"chat_template_kwargs": arguments}
    return yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)


def needs_trust(recipe: Recipe, trains: bool = True) -> bool:
    """Return whether a recipe could run code here, or send a key or a question elsewhere."""
    if any(needs_trust(member, trains) for member in recipe.members.values()):
        return True
    runs_code = recipe.plugins(trains) or any(tool.kind != "search" for tool in recipe.env_tools)
    runs_code = bool(runs_code or getattr(recipe.env, "command", None))
    return runs_code or recipe.sandbox.kind != "local" or not isinstance(recipe.retriever, IndexConfig)


def _read_exported(model: str, needs_weights: bool) -> dict[str, Any]:
    """Return the settings that were exported with a model, or {} if it has none.

    The folder may be untrusted, so settings that could run code here, or send a key or a question elsewhere,
    are refused.
    """
    folder = fetch_model(model) if needs_weights else fetch_files(model, AGENT_SETTINGS)
    if not (path := folder / AGENT_SETTINGS).is_file():
        return {}
    written = read_recipe(str(path))
    values = {key: value for key, value in written.items() if key in (*_EXPORTED_SECTIONS, "generator")}
    if isinstance(section := written.get("model"), dict):
        values["model"] = {"chat_template_kwargs": section.get("chat_template_kwargs", {})}
    recipe = make_recipe(merge(values, {"model": {"name": model}}), (), str(path))
    if needs_trust(recipe):
        raise InputError(
            f"{path} names a plug-in, an outside service, another sandbox or a tool that runs code. "
            f"If you trust it, add --recipe {path}"
        )
    # The first release exported a stand-in for every reward.
    return as_stored(merge({"eval": {"reward": False}}, values))
