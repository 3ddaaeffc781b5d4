"""Everything that an evaluation reads, loaded and checked before anything is started."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raypipe.config.env import ENV_KINDS
from raypipe.config.loading import make_recipe, merge, read_recipe, split_task, with_overrides
from raypipe.config.method import LearnedRewardConfig
from raypipe.config.mix import naming
from raypipe.config.plugin import PluginConfig
from raypipe.config.recipe import Recipe
from raypipe.config.roles import ModelConfig
from raypipe.config.section import Section
from raypipe.data.fingerprints import of_columns, of_problems
from raypipe.data.mixing import into_mix
from raypipe.data.splits import at_most
from raypipe.launch.agent_settings import agent_values, has_data
from raypipe.launch.inputs import Inputs, check_models, keep_earlier_rules
from raypipe.launch.portable import portable
from raypipe.launch.submitted import check_lasting
from raypipe.models.chat_template import template_identity
from raypipe.models.hub import fetch_model, fetch_tokenizer, tokenizer_files
from raypipe.problem import Problem
from raypipe.services.judging.judge import judge_identity
from raypipe.services.reward_model.manifest import check_reward_model
from raypipe.store.checkpoints import Checkpoint
from raypipe.store.directory import RunDirectory
from raypipe.store.stored import StoredRun, find_weights, names_in
from raypipe.tasks.families import kind_of_file, make_task
from raypipe.tasks.user_code.loading import load_plugin, plugin_identity
from raypipe.util import fingerprints
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact_uris

# The retriever's keys that do not change what a search finds.
_OPERATIONAL_KEYS = {"max_workers", "gpus", "key_variable", "batch", "concurrency", "rate", "cache"}
_IN_INDEX_NAME = {"version", "passage_words"}
# The keys that the first release hashed. A later key counts only where it is not at its default.
_FIRST_ENV_KEYS = (
    "kind file name options max_action_tokens max_observation_tokens max_context_tokens max_turns "
    "instructions dialect abstain"
)
_FIRST_RETRIEVER_KEYS = (
    "kind file name options top_k index encoder query_prefix passage_prefix structure effort url provider "
    "language country zone"
)


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `raypipe eval`."""

    model: str  # a run directory, one of its checkpoints, a model's folder or a hub name
    data: Sequence[str] = ()
    corpus: str | None = None
    recipe: str | None = None
    limit: int | None = None
    out: str | None = None
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class EvalInputs:
    """The checked inputs of an evaluation."""

    inputs: Inputs
    checkpoint: Checkpoint | None
    identity: str  # a hash of all that decides the results
    earlier: StoredRun | None  # an attempt at this same evaluation


def load_eval_inputs(request: EvalRequest, is_local: bool) -> EvalInputs:
    """Load and check an evaluation's inputs, without writing anything."""
    run, checkpoint = find_weights(request.model)
    recipe = keep_earlier_rules(_recipe(request, run))
    checkpoint = None if recipe.model.endpoint else checkpoint
    check_lasting(recipe)
    problems = _problems(recipe, request.limit)
    if fault := _reward_fault(recipe):
        trained = [each.reward for each in (run.recipe, *run.recipe.members.values())] if run else []
        if recipe.reward not in trained:  # The user has just named this reward.
            raise InputError(fault)
        recipe = _without_reward(recipe)
    check_models(recipe, is_local, trains=False, takes_endpoint=True)
    identity = _identity(recipe, checkpoint, problems)
    if recipe.eval.reward and _is_in(_folder(recipe, identity), identity):
        recipe = _without_reward(recipe)
        fault = f"{_folder(recipe, identity)} began without it. Choose another --out to add it."
    elif recipe.eval.reward:
        identity = fingerprints.of_value([identity, *_reward_identity(recipe, problems)])
    directory = RunDirectory(_folder(recipe, identity))
    warnings = make_task(recipe).warnings(problems, trains=False)
    warnings += [f"This evaluation reports no reward. {fault}"] if fault else []
    inputs = Inputs(portable(recipe, directory), directory, [], {"test": problems}, [], warnings)
    return EvalInputs(inputs, checkpoint, identity, _earlier_attempt(directory.folder.location, identity))


def _recipe(request: EvalRequest, run: StoredRun | None) -> Recipe:
    task, overrides = split_task(request.overrides)
    endpoint = _endpoint(request.recipe, overrides)
    values = agent_values(request.model, run, request.recipe, request.corpus, task, not endpoint)
    if endpoint:
        values = merge(values, _for_endpoint(endpoint))
    if not has_data(values):
        if not request.data:
            raise InputError("Name the questions with --data, and the passages to search with --corpus.")
        if "env" not in values:
            kind = kind_of_file(request.data[0])
            values = {"env": {"kind": kind}, "reward": {"kind": ENV_KINDS[kind].rewards[0]}} | values
    given = {"data": {"test": list(request.data)} if request.data else {}, "run": {"dir": request.out}}
    return make_recipe(merge(values, given), overrides, "The recipe of this evaluation")


def _endpoint(recipe: str | None, overrides: Sequence[str]) -> Any:
    """Return the values of `model.endpoint`, which are needed before the model's files are fetched."""
    model = with_overrides(read_recipe(recipe) if recipe else {}, overrides).get("model")
    return model.get("endpoint") if isinstance(model, dict) else None


def _for_endpoint(endpoint: Any) -> dict[str, Any]:
    """Return the values that put an endpoint in the model's place, and name the evaluation after it."""
    name = str(endpoint.get("model")) if isinstance(endpoint, dict) else ""
    return {
        "run": {"name": re.sub(r"[^\w.-]+", "-", name)},
        "model": {"endpoint": endpoint, "lora": None, "chat_template": None},
        # With one generator, `eval.concurrency` and a Retry-After hold for the whole job.
        "generator": {"workers": 1, "max_workers": None, "tensor_parallel": 1, "engine": "torch"},
    }


def _problems(recipe: Recipe, limit: int | None) -> list[Problem]:
    mixed = []
    for name, member in recipe.members.items():
        with naming(name):
            mixed += into_mix(name, _problems(member, limit))
    if mixed:
        return mixed
    task = make_task(recipe)
    if recipe.data.test:
        problems = task.reader.read_all(recipe.data.test, "test")
    elif generated := task.generate_splits():
        problems = generated["test"]
    else:
        raise InputError("The recipe has no data.test. Name the questions with --data.")
    names = dict.fromkeys(each.dataset for each in problems)
    return [kept for name in names for kept in at_most([p for p in problems if p.dataset == name], limit)]


def _reward_fault(recipe: Recipe) -> str | None:
    """Load the reward that the evaluation reports. Return why that fails, as when its file is gone."""
    try:
        if recipe.eval.reward and isinstance(recipe.reward, PluginConfig):
            load_plugin(recipe.reward, "reward")
        elif recipe.eval.reward and isinstance(recipe.reward, LearnedRewardConfig):
            check_reward_model(recipe.reward)
    except InputError as error:
        return str(error)
    faults = {name: _reward_fault(member) for name, member in recipe.members.items()}
    return next((f"In env.tasks.{name}: {fault}" for name, fault in faults.items() if fault), None)


def _without_reward(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"eval": recipe.eval.model_copy(update={"reward": False})})


def _reward_identity(recipe: Recipe, problems: list[Problem]) -> list[object]:
    return [
        recipe.reward.model_dump(exclude={"file", "device"}),
        isinstance(recipe.reward, PluginConfig) and plugin_identity(recipe.reward),
        recipe.has_own_reward and of_columns(problems),
        *(_reward_identity(member, []) for member in recipe.members.values()),
    ]


def _folder(recipe: Recipe, identity: str) -> str:
    """Return where the evaluation goes. The same command finds the same folder, and so can resume."""
    return recipe.run.dir or f"evals/{recipe.run.name}-{identity[:8]}"


def _is_in(location: str, identity: str) -> bool:
    return "summary.json" in names_in(location) and StoredRun(location).summary.get("evaluation") == identity


def _identity(recipe: Recipe, checkpoint: Checkpoint | None, problems: list[Problem]) -> str:
    """Return a hash of what decides the results, but for the reward. It is stored, and must not change."""
    left_out = _OPERATIONAL_KEYS | _IN_INDEX_NAME | _later_defaults(recipe.retriever, _FIRST_RETRIEVER_KEYS)
    retriever = redact_uris(recipe.retriever.model_dump_json(exclude=left_out))
    # Format 1 has a place for each of these, whichever of them the task fills.
    settings = {"eval": False, "sandbox": False, "retriever": retriever, "index": None, "world": False}
    model = recipe.model.model_dump(include={"lora", "precision"})
    model |= recipe.model.model_dump(include={"chat_template_kwargs"}, exclude_defaults=True)
    # A plug-in environment had no `think` then.
    env_keys = _FIRST_ENV_KEYS + ("" if recipe.env.kind == "plugin" else " think")
    return fingerprints.of_value(
        [
            _policy_identity(recipe.model),
            checkpoint and checkpoint.checksums,
            model | template_identity(recipe.model),
            recipe.env.model_dump(exclude=_later_defaults(recipe.env, env_keys)),
            *(settings | make_task(recipe).evaluation_settings()).values(),
            [plugin_identity(each) for each in recipe.plugins(trains=False).values()],
            of_problems(problems),
            [(each.dataset, each.id) for each in problems],
            recipe.llm_judge and judge_identity(recipe.llm_judge),
        ]
    )


def _policy_identity(model: ModelConfig) -> str:
    """Return a hash of the model's weights, or else of the endpoint and the tokenizer that counts for it."""
    if not model.endpoint:
        return fingerprints.of_model(fetch_model(model.name))
    tokenizer = fingerprints.of_files(map(str, tokenizer_files(fetch_tokenizer(model.name))))
    endpoint = model.endpoint
    return fingerprints.of_value([redact_uris(endpoint.url), endpoint.model, endpoint.options, tokenizer])


def _later_defaults(section: Section, first_keys: str) -> set[str]:
    """Return the section's keys that are not among `first_keys`, and are at their defaults."""
    return (
        type(section).model_fields.keys()
        - first_keys.split()
        - section.model_dump(exclude_defaults=True).keys()
    )


def _earlier_attempt(location: str, identity: str) -> StoredRun | None:
    """Return the same evaluation in `location`, or None if that is empty. Raise if it holds anything else."""
    if not names_in(location):
        return None
    if _is_in(location, identity):
        return StoredRun(location)
    raise InputError(
        f"{location} is not empty, and holds no evaluation of these weights, questions, passages, agent "
        "settings, matching rule, reward and judge. Choose another --out, or remove it."
    )
