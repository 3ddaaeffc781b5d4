"""Whether a command may go on with the run that is in its directory, and where it starts."""

import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from raypipe.config.mix import member_values
from raypipe.config.recipe import Recipe, RunConfig
from raypipe.data.fingerprints import of_problems
from raypipe.flow.order import order_of
from raypipe.flow.stage import Stage
from raypipe.launch.inputs import Inputs
from raypipe.reporting.labels import flat_values
from raypipe.store.checkpoints import Checkpoint, list_checkpoints
from raypipe.store.directory import public_values
from raypipe.store.stored import StoredRun, find_weights, names_in
from raypipe.util.decoding import warn_once
from raypipe.util.errors import InputError
from raypipe.util.secrets import each_text, redact_uris

# The keys that may change on a resume. They say how long, where or how fast, and not what is learned.
# File names are among them, because files are compared by their content.
_MAY_CHANGE = {
    "run": "name dir steps checkpoint_every keep_checkpoints restarts stop_on_collapse timeout_s",
    "model": "device chat_template",
    "data": "train validation test corpus epochs",
    "generator": "workers max_workers engine tensor_parallel gpu_memory cache_tokens batch_tokens max_groups",
    "learner": "workers zero offload recompute attention micro_batch_tokens max_first_gap",
    "flow": "max_queue_bytes lease_s attempts",
    "retriever": "file index max_workers gpus url key_variable batch concurrency rate cache zone",
    "llm_judge": "key_variable timeout_s attempts engine device concurrency give_up_s cache",
    "sandbox": "kind url concurrency",
    "reward": "file device",
    "eval": "every concurrency",
    "env": "*file *command concurrency timeout_s tools.*.pure tools.*variable* tools.*.url",
    **dict.fromkeys(("expansion", "advantage", "loss", "warm_start"), "file"),
    **dict.fromkeys(("tools", "judges", "tracking", "cluster"), "*"),
}


@dataclass(frozen=True)
class Start:
    """The checkpoints that a learner loads. With none, it starts from the model and does any warm start."""

    checkpoint: Checkpoint | None = None
    reference: Checkpoint | None = None
    fork: Checkpoint | None = None
    forgets_moments: bool = False  # Adam's, if the fork's gradients have another scale than its parent's


def earlier_run(location: str) -> StoredRun | None:
    """Return the training run in `location`, or None. Raise InputError if it holds an evaluation."""
    if "summary.json" not in names_in(location):
        return None
    if (run := StoredRun(location)).summary.get("job") != "train":
        raise InputError(f"run.dir {run.shown} holds an evaluation. Choose another.")
    return run


def check_same_run(earlier: StoredRun, inputs: Inputs) -> None:
    """Raise InputError, listing the differences, unless `inputs` may resume the earlier run."""
    recipe = inputs.recipe
    differences = [
        f"{key}: {old!r} -> {new!r}"
        for key, (old, new) in _changes(earlier.recipe, recipe).items()
        if not _may_change(key) or (key == "eval.every" and Stage.of(earlier.recipe) != Stage.of(recipe))
    ]
    checkpoints = earlier.checkpoints()
    if (last := earlier.summary.get("last_checkpoint")) and not checkpoints:
        raise InputError(
            f"{earlier.shown} had a checkpoint of step {last}, and now has none. To start it again would "
            "erase its records. Put the checkpoint back, or choose a new run.dir."
        )
    if not differences:
        old = earlier.summary["inputs"]
        new = inputs.identities(old)
        # The first release left out some columns of tests, and hashed the problems without them.
        for split, problems in {"train": inputs.train, **inputs.held_out}.items():
            if old.get(split) == of_problems(each.without_added_tests() for each in problems):
                new[split] = old[split]
        changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        # A plug-in's code may change, since it may need a fix for the run to go on.
        differences = [f"the content of {name}" for name in changed if not name.endswith("_plugin")]
        if changed and not differences:
            names = ", ".join(name.removesuffix("_plugin") for name in changed)
            warn_once(f"Warning: these plug-ins or servers have changed since the last launch: {names}.")
    if checkpoints and not differences:
        if checkpoints[-1].state()["flow"]["order"] != order_of(inputs.train, recipe).identity:
            differences = ["the names of the files in data.train, or the ids in them"]
        elif checkpoints[-1].step > recipe.run.steps:
            differences = [f"run.steps: {recipe.run.steps}, and it has trained {checkpoints[-1].step}"]
    if differences:
        listed = "".join(f"  {each}\n" for each in differences)
        raise InputError(
            f"{earlier.shown} holds a run that differs from this one:\n{listed}Undo that to go on. "
            f"Or choose a new run.dir, and add run.fork={earlier.shown} to start from its weights."
        )


def is_done(earlier: StoredRun, recipe: Recipe) -> bool:
    """Return whether the earlier run finished, and the recipe does not change its length."""
    is_longer = bool(_changes(earlier.recipe, recipe).keys() & {"run.steps", "data.epochs"})
    if earlier.recipe is recipe:  # The stored one is damaged, so only the summary can tell.
        is_longer = earlier.summary["steps"] < recipe.run.steps
    return earlier.summary["status"] == "finished" and not is_longer


def find_fork(config: RunConfig) -> Checkpoint | None:
    """Return the checkpoint that `run.fork` names, or None if that key is not set."""
    if config.fork is None:
        return None
    if (checkpoint := find_weights(config.fork)[1]) is None:
        raise InputError(f"run.fork {config.fork} is neither a run directory nor one of its checkpoints.")
    return checkpoint


def find_start(inputs: Inputs) -> Start:
    """Return where the learner starts: the run's last checkpoint, or else any fork."""
    recipe, checkpoints = inputs.recipe, list_checkpoints(inputs.directory.checkpoints)
    if not checkpoints:
        return Start(fork=find_fork(recipe.run), forgets_moments=_rescales_gradients(recipe))
    if not has_own_reference(recipe):
        return Start(checkpoints[-1])
    if checkpoints[0].step:
        raise InputError(
            "The checkpoint of step 0 is gone, and it was the reference model of loss.kl. Use run.fork."
        )
    return Start(checkpoints[-1], checkpoints[0])


def has_own_reference(recipe: Recipe) -> bool:
    """Return whether the KL reference is step 0's checkpoint, whose weights differ from the model's."""
    return bool(recipe.loss.kl and (recipe.warm_start or recipe.run.fork))


def _rescales_gradients(recipe: Recipe) -> bool:
    """Return whether the recipe is a fork that changes the scale of its parent's advantages or loss."""

    def scale(values: dict[str, Any]) -> list[Any]:
        flat = dict(flat_values(values))
        keys = ("scale_advantage", "loss.average_length", "loss.file", "advantage.file")
        return [flat.get(key) for key in keys]

    with suppress(InputError):  # A run whose recipe is damaged can still be forked.
        if recipe.run.fork and (parent := find_weights(recipe.run.fork)[0]):
            return scale(parent.values) != scale(public_values(recipe))
    return False


def _changes(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    before, after = (_flat(each) for each in (old, new))
    keys = dict.fromkeys([*before, *after])
    pairs = {key: (before.get(key), after.get(key)) for key in keys}
    # The first release also masked what looked like a secret in prose, such as ?author=NAME.
    return {
        key: (was, now) for key, (was, now) in pairs.items() if was not in (now, each_text(redact_uris, now))
    }


def _flat(recipe: Recipe) -> dict[str, Any]:
    """Return a recipe's values under dotted keys, such as `env.tools.0.file`."""
    values = public_values(recipe)
    for env in (each["env"] for each in (values, *member_values(values).values())):
        if "tools" in env:
            env["tools"] = {str(n): tool for n, tool in enumerate(env["tools"])}
    return dict(flat_values(values))


def _may_change(key: str) -> bool:
    section, _, name = re.sub(r"^env\.tasks\.[^.]+\.", "", key).partition(".")
    return any(fnmatchcase(name, each) for each in _MAY_CHANGE.get(section, "").split())
