"""The retriever that a recipe names, for every family whose agent can search."""

from typing import Any

from raypipe.config.data import WorldConfig
from raypipe.config.recipe import Recipe
from raypipe.config.search import IndexConfig, RemoteConfig, WebConfig
from raypipe.data.files import write_dataset
from raypipe.data.world import generate_world
from raypipe.services.base import Service
from raypipe.services.retrieval.index import index_name
from raypipe.services.retrieval.service import IndexService
from raypipe.services.search.service import RemoteService, WebService
from raypipe.tasks.user_code.adapters import PluginToolService
from raypipe.util.storage import Folder


def retriever_service(recipe: Recipe) -> Service:
    config, tools = recipe.retriever, recipe.tools
    if isinstance(config, IndexConfig):
        return IndexService(config, tools, recipe.data.corpus, _searched_world(recipe))
    if isinstance(config, WebConfig):
        return WebService(config, tools)
    if isinstance(config, RemoteConfig):
        return RemoteService(config, tools)
    return PluginToolService(config, tools)


def write_searched_world(recipe: Recipe, folder: Folder) -> None:
    """Write the sample world into a run directory, if the agent searches it."""
    if world := _searched_world(recipe):
        write_dataset(generate_world(world), folder / "world")


def corpus_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the part of a task's `evaluation_settings` that says which passages are searched."""
    index, world = recipe.index, _searched_world(recipe)
    return {
        "index": index and index_name(recipe.data.corpus, index),
        "world": world.model_dump(exclude={"search_share"}) if world else False,
    }


def _searched_world(recipe: Recipe) -> WorldConfig | None:
    """Return the sample world, if its passages are the corpus."""
    index, data = recipe.index, recipe.data
    return data.world if index and not (index.index or data.corpus or data.train) else None
