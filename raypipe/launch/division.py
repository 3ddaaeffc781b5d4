"""Divides a number of GPUs among a recipe's roles, by changing the keys in `cluster.divide`."""

import math

from raypipe.config.recipe import Recipe
from raypipe.config.section import Section

# A small recipe grows to fill one machine, and no further: past that, the learner would span machines.
_GPUS_OF_A_MACHINE = 8


def divide_gpus(recipe: Recipe, gpus: float, retriever_gpus: int, trains: bool) -> dict[str, int]:
    """Return new values for the keys in `cluster.divide`, or none if the recipe suits `gpus` as it is.

    `gpus` are for the generators, the learner and the retriever, which asks for `retriever_gpus` of them.
    The retriever is the first to give some up. The generators and the learner then share the rest in the
    recipe's own proportion. Each keeps at least one worker, so the result may still not fit.
    """
    free, width = recipe.cluster.divide, recipe.generator.tensor_parallel
    generators, learners = recipe.generator.workers, recipe.learner.workers if trains else 0
    asked, retriever = generators * width + learners, retriever_gpus
    if asked + retriever > gpus:
        retriever = min(retriever, 1) if "retriever.gpus" in free else retriever
        room = min(asked, int(gpus) - retriever)
    elif trains and math.isfinite(gpus) and asked + retriever < min(gpus, _GPUS_OF_A_MACHINE):
        room = min(int(gpus), _GPUS_OF_A_MACHINE) - retriever
    else:
        return {}
    if "generator.workers" in free:
        for_learner = round(room * learners / asked) if "learner.workers" in free else learners
        generators = max(1, (room - for_learner) // width)
        if "generator.max_workers" not in free:
            generators = min(generators, recipe.generator.max_workers or generators)
    division = {"generator.workers": generators, "generator.max_workers": generators}
    if trains:
        division["learner.workers"] = max(1, room - generators * width)
    if retriever_gpus:
        division["retriever.gpus"] = retriever
    return {key: value for key, value in division.items() if key in free}


def with_division(recipe: Recipe, division: dict[str, int]) -> Recipe:
    """Return the recipe with the values that `divide_gpus` chose."""
    for key, value in division.items():
        name, _, field = key.partition(".")
        section: Section = getattr(recipe, name)
        recipe = recipe.model_copy(update={name: section.model_copy(update={field: value})})
    return recipe
