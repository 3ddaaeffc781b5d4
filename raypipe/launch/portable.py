"""A recipe that means the same in every process, on any node."""

from raypipe.config.method import LearnedRewardConfig
from raypipe.config.mix import OWN_SECTIONS, MemberConfig, MixEnvConfig, naming
from raypipe.config.plugin import PluginFile
from raypipe.config.recipe import Recipe
from raypipe.config.search import DenseConfig
from raypipe.config.section import Section
from raypipe.launch.submitted import on_any_node
from raypipe.models.hub import VOCABULARIES, fetch_model
from raypipe.store.directory import RunDirectory
from raypipe.tasks.user_code.loading import FROM_PYTHON
from raypipe.util.errors import InputError
from raypipe.util.storage import expand


def portable(recipe: Recipe, directory: RunDirectory) -> Recipe:
    """Download the recipe's models, and return it with paths that are valid in any process."""
    values = recipe.model_dump()
    values["run"]["dir"] = directory.folder.location
    for split in ("train", "validation", "test"):
        values["data"][split] = [on_any_node(file) for file in values["data"][split]]
    if recipe.run.fork:
        values["run"]["fork"] = on_any_node(recipe.run.fork)
    if recipe.data.corpus:
        values["data"]["corpus"] = on_any_node(recipe.data.corpus)
    if recipe.warm_start and recipe.warm_start.file:
        values["warm_start"]["file"] = on_any_node(recipe.warm_start.file)
    template = recipe.model.chat_template and on_any_node(recipe.model.chat_template)
    name = _named(recipe.model.name) if recipe.model.endpoint else _fetched(recipe.model.name)
    # A copy, unlike a dump, still carries the template's text.
    values["model"] = recipe.model.model_copy(update={"name": name, "chat_template": template})
    if isinstance(recipe.reward, LearnedRewardConfig):
        values["reward"]["model"] = on_any_node(recipe.reward.model)
    if isinstance(recipe.index, DenseConfig):
        values["retriever"]["encoder"] = _fetched(recipe.index.encoder)
    for key in ("index", "cache"):
        if values["retriever"].get(key):
            values["retriever"][key] = on_any_node(values["retriever"][key])
    values |= {key: _on_any_node(each) for key, each in recipe.plugins().items() if key in values}
    if recipe.env_tools:  # As objects, they keep the code and the schemas that were read.
        values["env"]["tools"] = [_on_any_node(tool) for tool in recipe.env_tools]
    if recipe.llm_judge and not recipe.llm_judge.url:
        values["llm_judge"]["model"] = _fetched(recipe.llm_judge.model)
    if isinstance(recipe.env, MixEnvConfig):
        values["env"]["tasks"] = {
            name: _portable_member(name, member, recipe, directory)
            for name, member in recipe.env.tasks.items()
        }
    return Recipe.model_validate(values)


def _portable_member(name: str, member: MemberConfig, mix: Recipe, directory: RunDirectory) -> MemberConfig:
    with naming(name):
        recipe = portable(mix.members[name], directory)
    sections = {key: getattr(recipe, key) for key in (*OWN_SECTIONS, "expansion") if getattr(member, key)}
    if member.warm_start and member.warm_start.file:
        file = on_any_node(member.warm_start.file)
        sections["warm_start"] = member.warm_start.model_copy(update={"file": file})
    return member.model_copy(update=sections)


def _on_any_node(section: Section) -> Section:
    """Return a section with the path of its plug-in, if it names one, valid in any process."""
    if isinstance(section, PluginFile) and section.file != FROM_PYTHON:
        return section.model_copy(update={"file": on_any_node(section.file)})
    return section


def _fetched(model: str) -> str:
    if not any((fetch_model(model) / name).is_file() for name in VOCABULARIES):
        raise InputError(f"The model {model} has no tokenizer files.")
    return _named(model)


def _named(model: str) -> str:
    return on_any_node(model) if expand(model).is_dir() else model
