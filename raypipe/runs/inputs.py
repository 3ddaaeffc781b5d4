"""Everything that a run reads, loaded and checked before anything is started."""

import itertools
import random
from collections import deque
from dataclasses import dataclass

from raypipe.config.recipe import DenseConfig, Recipe
from raypipe.data.files import read_corpus, write_dataset
from raypipe.data.problem import Problem
from raypipe.data.splits import load_splits
from raypipe.data.world import generate_world
from raypipe.envs.demonstrations import Script, read_scripts
from raypipe.errors import InputError
from raypipe.hub import fetch_config, fetch_model
from raypipe.runs.directory import RunDirectory, new_location
from raypipe.runs.layout import check_installed, lay_out, this_machine
from raypipe.runs.submitted import check_lasting, on_any_node
from raypipe.storage import expand

_CORPUS_ROWS_CHECKED = 100_000  # The rest are checked as the index is built.


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe  # with paths that hold in any process
    directory: RunDirectory
    train: list[Problem]
    held_out: dict[str, list[Problem]]  # the splits to evaluate on
    scripts: list[Script]
    corpus: str

    def create_directory(self) -> None:
        from raypipe.text import Codec

        tokenizer = Codec(self.recipe.model.name).tokenizer
        self.directory.write_config(self.recipe)
        self.directory.write_tokenizer(tokenizer)
        if self.recipe.data.world and not self.recipe.data.corpus:
            write_dataset(generate_world(self.recipe.data.world), self.directory.folder / "world")


def load_data(recipe: Recipe) -> tuple[dict[str, list[Problem]], list[Script]]:
    splits = load_splits(recipe.data)
    if recipe.data.corpus:
        deque(itertools.islice(read_corpus(recipe.data.corpus), _CORPUS_ROWS_CHECKED), maxlen=0)
    elif recipe.data.train:
        raise InputError("data.train needs a corpus to search. Set data.corpus too.")
    return splits, _scripts(recipe, splits["train"])


def load_inputs(recipe: Recipe, is_local: bool) -> Inputs:
    """Writes nothing. The quickest checks come first, and downloading weights last."""
    check_lasting(recipe)
    directory = RunDirectory(new_location(recipe.run))
    splits, scripts = load_data(recipe)
    fetch_config(recipe.model.name)

    from raypipe.models import check_model

    check_model(recipe.model.name, recipe.env.max_context_tokens, recipe.generator.tensor_parallel)
    check_installed(lay_out(recipe, this_machine(), can_grow=not is_local))
    corpus = on_any_node(recipe.data.corpus or (directory.folder / "world/corpus.jsonl").location)
    held_out: dict[str, list[Problem]] = {
        split: _at_most(splits[split], recipe.eval.limit) for split in recipe.eval.splits if splits[split]
    }

    values = recipe.model_dump()
    values["run"]["dir"] = directory.folder.location
    for split in ("train", "validation", "test"):
        values["data"][split] = [on_any_node(file) for file in values["data"][split]]
    if recipe.data.corpus:
        values["data"]["corpus"] = corpus
    if recipe.warm_start and recipe.warm_start.file:
        values["warm_start"]["file"] = on_any_node(recipe.warm_start.file)
    values["model"]["name"] = _fetched(recipe.model.name)
    if isinstance(recipe.retriever, DenseConfig):
        values["retriever"]["encoder"] = _fetched(recipe.retriever.encoder)
    return Inputs(Recipe.model_validate(values), directory, splits["train"], held_out, scripts, corpus)


def _fetched(model: str) -> str:
    fetch_model(model)
    return on_any_node(model) if expand(model).is_dir() else model


def _at_most(problems: list[Problem], limit: int | None) -> list[Problem]:
    """A fixed sample, since the first rows of a file are often all of one kind."""
    if limit is None or limit >= len(problems):
        return problems
    return [problems[row] for row in sorted(random.Random(0).sample(range(len(problems)), limit))]


def _scripts(recipe: Recipe, train: list[Problem]) -> list[Script]:
    config = recipe.warm_start
    if config is None:
        return []
    if config.file:
        return read_scripts(config.file)
    if len(train) < (config.demonstrations or 0):
        raise InputError(
            f"warm_start.demonstrations is {config.demonstrations}, but there are only {len(train)} training "
            "questions to derive them from. Lower it, set warm_start.file, or set warm_start=null."
        )
    return []
