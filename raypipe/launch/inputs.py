"""Everything that a run reads, loaded and checked before anything is started."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raypipe.config.method import PluginLossConfig
from raypipe.config.mix import naming
from raypipe.config.plugin import PluginConfig
from raypipe.config.recipe import LEARNER_PLUGINS, Recipe
from raypipe.config.search import IndexConfig
from raypipe.data.fingerprints import of_columns, of_problems
from raypipe.data.mixing import by_member, into_mix
from raypipe.data.splits import at_most
from raypipe.flow.stage import Stage
from raypipe.launch.agent_settings import warn_of_masked_prompt
from raypipe.launch.layout import ROLE_NODES, check_installed, lay_out, this_machine
from raypipe.launch.portable import portable
from raypipe.launch.submitted import check_lasting
from raypipe.models.chat_template import template_identity, template_of
from raypipe.models.checks import check_model
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.store.directory import RunDirectory, run_location
from raypipe.store.stored import stored_recipe
from raypipe.tasks.base import Task
from raypipe.tasks.families import make_task
from raypipe.tasks.user_code.advantage import check_advantage
from raypipe.tasks.user_code.loading import code_of, load_plugin, plugin_identity
from raypipe.util.errors import InputError
from raypipe.util.storage import open_bytes


@dataclass(frozen=True)
class Inputs:
    """The checked inputs of a job. An evaluation has no `train` problems."""

    recipe: Recipe  # with paths that are valid in any process
    directory: RunDirectory
    train: list[Problem]
    held_out: dict[str, list[Problem]]  # the splits to evaluate on
    scripts: list[Any]  # the demonstrations in `warm_start.file`
    warnings: Sequence[str] = ()
    shipped_texts: dict[str, str] = field(default_factory=dict)  # of the recipes that the command read

    @cached_property
    def task(self) -> Task:
        return make_task(self.recipe)

    def create_directory(self) -> None:
        """Write the recipe, the tokenizer and the task's own files to the run directory."""
        self.directory.write_config(self.recipe)
        if self.shipped_texts:
            self.directory.write_shipped(self.shipped_texts)
        if not self.recipe.model.endpoint:
            self.directory.write_tokenizer(self.recipe.model)
        self.task.write_files(self.directory.folder)

    def identities(self, earlier: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return hashes of what two runs must share for their metrics to be comparable.

        `earlier` are those of the run's first launch. If it hashed no columns, none are hashed now.
        """
        splits = {"train": self.train, **self.held_out}
        found = {split: of_problems(problems) for split, problems in splits.items() if problems}
        # Only the user's code can read other columns, and the learner is given none.
        has_own_code = self.recipe.has_own_reward or self.recipe.plugins().keys() - LEARNER_PLUGINS
        reads_columns = has_own_code or any(
            hasattr(each.env, "command") for each in (self.recipe, *self.recipe.members.values())
        )
        if reads_columns and (not earlier or any(name.endswith("_columns") for name in earlier)):
            found |= {
                f"{split}_columns": of_columns(problems) for split, problems in splits.items() if problems
            }
        found |= {
            f"{name}_plugin": plugin_identity(each)
            for name, each in self.recipe.plugins(bool(self.train)).items()
        }
        for section, service in self.task.services(bool(self.train)).items():
            member = section[: section.rfind(".") + 1]  # such as `env.tasks.maths.`, in a mix
            found |= {member + name: identity for name, identity in service.identity().items()}
        return found | template_identity(self.recipe.model)


def keep_earlier_rules(recipe: Recipe) -> Recipe:
    """Return the recipe with the `matching` and `retriever.version` of any run or evaluation in `run.dir`.

    Their defaults differ between releases, and a run goes on as it began. A key that the recipe sets is kept.
    If the file of `model.chat_template` is gone, the run's copy takes its place.
    """
    if not (earlier := recipe.run.dir and stored_recipe(recipe.run.dir)):
        return recipe
    kept: dict[str, Any] = {} if "matching" in recipe.model_fields_set else {"matching": earlier.matching}
    now, then = recipe.retriever, earlier.retriever
    if (
        isinstance(now, IndexConfig)
        and isinstance(then, IndexConfig)
        and "version" not in now.model_fields_set
    ):
        kept["retriever"] = now.model_copy(update={"version": then.version})
    if recipe.model.chat_template and earlier.model.chat_template and _is_gone(recipe.model.chat_template):
        kept["model"] = recipe.model.model_copy(update={"chat_template": earlier.model.chat_template})
    return recipe.model_copy(update=kept)


def _is_gone(file: str) -> bool:
    with suppress(InputError), open_bytes(file):
        return False
    return True


def load_data(recipe: Recipe) -> tuple[dict[str, list[Problem]], list[Any]]:
    """Return the problems by split, and the demonstrations in any `warm_start.file`."""
    if recipe.members:
        return _load_mixed_data(recipe)
    task, warm_start = make_task(recipe), recipe.warm_start
    splits = task.load_splits()
    if not splits["train"]:
        raise InputError("Set data.train and data.corpus, or data.world for the sample world.")
    if Stage.of(recipe) and not splits["validation"]:
        raise InputError(
            "boundary.stage_modulator reads the validation split, which is empty. Set data.validation, "
            "or raise data.validation_share."
        )
    if warm_start and warm_start.file:
        return splits, task.read_demonstrations(warm_start.file)
    if warm_start and (count := len(splits["train"])) < (warm_start.demonstrations or 0):
        raise InputError(
            f"warm_start.demonstrations is {warm_start.demonstrations}, but there are only {count} training "
            "questions to derive them from. Lower it, set warm_start.file, or set warm_start=null."
        )
    return splits, []


def _load_mixed_data(recipe: Recipe) -> tuple[dict[str, list[Problem]], list[Any]]:
    splits: dict[str, list[Problem]] = {}
    scripts = []
    for name, member in recipe.members.items():
        with naming(name):
            own_splits, own_scripts = load_data(member)
        for split, problems in own_splits.items():
            splits.setdefault(split, []).extend(into_mix(name, problems))
        if member.warm_start:
            scripts.append((name, own_scripts, [] if own_scripts else own_splits["train"]))
    return splits, scripts


def _sample(recipe: Recipe, problems: list[Problem], limit: int | None) -> list[Problem]:
    """Return the problems to evaluate on. In a mix, the limit is for each member."""
    parts = by_member(problems).values() if recipe.members else [problems]
    return [problem for part in parts for problem in at_most(part, limit)]


def load_inputs(recipe: Recipe, is_local: bool) -> Inputs:
    """Load and check a run's inputs, without writing anything.

    The quickest checks come first, and downloading weights comes last.
    """
    check_lasting(recipe)
    directory = RunDirectory(run_location(recipe.run))
    recipe = keep_earlier_rules(recipe)
    splits, scripts = load_data(recipe)
    check_learner_plugins(recipe)
    check_models(recipe, is_local, trains=True)
    held_out: dict[str, list[Problem]] = {
        split: _sample(recipe, splits[split], recipe.eval.limit_of(split))
        for split in recipe.eval.splits
        if splits[split]
    }
    warnings = make_task(recipe).warnings([problem for split in splits.values() for problem in split])
    texts = recipe.shipped_texts
    return Inputs(portable(recipe, directory), directory, splits["train"], held_out, scripts, warnings, texts)


def load_plugins(recipe: Recipe, trains: bool = True) -> None:
    """Check that the recipe's plug-ins load. Afterwards the recipe carries their code."""
    for name, member in recipe.members.items():
        with naming(name):
            load_plugins(member, trains)
    for section, plugin in ({} if recipe.members else recipe.plugins(trains)).items():
        # The service of the tools checks a file of functions.
        if isinstance(plugin, PluginConfig) and section not in LEARNER_PLUGINS:
            load_plugin(plugin, section)
        elif section == "env":  # An agent runs only in its own processes.
            code_of(plugin)


def check_learner_plugins(recipe: Recipe) -> None:
    """Load any plug-ins for the advantage and the loss, and try them. The recipe then carries their code."""
    if isinstance(recipe.advantage, PluginConfig):
        check_advantage(recipe.advantage)
    if isinstance(recipe.loss, PluginLossConfig):
        from raypipe.tasks.user_code.loss import PluginLoss  # It imports torch, which takes seconds.

        PluginLoss(recipe.loss).check()


def refuse_endpoint(recipe: Recipe) -> None:
    if recipe.model.endpoint:
        raise InputError("Only `raypipe eval` takes model.endpoint. Set it to null.")


def check_models(recipe: Recipe, is_local: bool, trains: bool, takes_endpoint: bool = False) -> None:
    """Check that the plug-ins, the services, the model and its engine could all start."""
    if not takes_endpoint:
        refuse_endpoint(recipe)
    warn_of_masked_prompt(recipe)
    for name, member in recipe.members.items():  # First, so that an error names the member.
        with naming(name):
            check_models(member, is_local, trains, takes_endpoint)
    load_plugins(recipe, trains)
    template_of(recipe.model)  # Afterwards the recipe carries its text.
    for service in make_task(recipe).services(trains).values():
        service.check()
    if recipe.model.endpoint:
        Tokenizer.of(recipe.model)
    else:
        check_model(recipe.model.name, recipe.env.max_context_tokens, recipe.generator.tensor_parallel)
    # A cluster is not known yet, so assume the kind that refuses least. The job checks the real one.
    resources = this_machine() | ({} if is_local else {ROLE_NODES: 1})
    check_installed(lay_out(recipe, resources, not is_local, trains))
    if recipe.model.chat_template or recipe.model.chat_template_kwargs:
        Tokenizer.of(recipe.model).check_template()
    make_task(recipe).check_template()
