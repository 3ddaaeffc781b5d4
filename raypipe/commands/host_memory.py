"""Whether one machine's memory holds all the roles of a run, and which keys would make it."""

from collections.abc import Iterator
from typing import Any

import psutil

from raypipe.commands import capacity, memory
from raypipe.config.recipe import Recipe
from raypipe.config.roles import LoraConfig
from raypipe.launch.layout import Layout
from raypipe.models.memory import PROCESS_BYTES, quick_size
from raypipe.tasks.families import make_task

_LEAST_SAVING = 0.02  # of the whole estimate, for a key to be worth naming


def memory_warnings(layout: Layout, in_process: bool = False) -> list[str]:
    """Return a warning if the roles' estimates add up to more than this machine has free."""
    recipe, services = layout.recipe, make_task(layout.recipe).services()
    # To size a judge or a reward model would import torch, so it counts only as a process.
    served = sum(
        PROCESS_BYTES if role.has_model else services[section].memory().host
        for section, role in layout.served.items()
    )
    needed = _needed(recipe, in_process)
    free = available_memory()
    if needed + served <= free:
        return []
    savings = [(needed - _needed(other, in_process), setting) for setting, other in _smaller(recipe)]
    helpful = [
        f"{setting} saves {saved / 1e9:.1f} GB"
        for saved, setting in sorted(savings, reverse=True)
        if saved >= max(_LEAST_SAVING * needed, 0.1e9)
    ]
    keys = f" Or change a key: {', '.join(helpful)}." if helpful else ""
    return [
        f"This run needs up to about {(needed + served) / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is "
        "available, so it may be slow or be killed. Close other programs, raise any container's limit, or "
        f"choose a smaller model.name.{keys}"
    ]


def available_memory() -> float:
    """Return the bytes that a run may take. The estimate includes this process, and so does this."""
    return capacity.free_memory() + psutil.Process().memory_info().rss


def _needed(recipe: Recipe, in_process: bool) -> float:
    """Return the bytes of the host's memory that the generators, the learner and the driver take."""
    model = quick_size(recipe.model)
    workers = [memory.generator_memory(recipe, model).host] * recipe.generator.workers
    workers += [memory.learner_memory(recipe, model).host] * recipe.learner.workers
    shared = len(workers) * PROCESS_BYTES + memory.light_bytes(recipe) if in_process else 0
    return sum(workers) + memory.driver_memory(recipe, model).host - shared


def _smaller(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Yield each override that may save memory, with the recipe that it gives."""

    def changed(section: str, **values: Any) -> Recipe:
        return recipe.model_copy(update={section: getattr(recipe, section).model_copy(update=values)})

    context = recipe.env.max_context_tokens
    if not recipe.model.lora and recipe.generator.engine == "torch":  # With vLLM, sizing it imports torch.
        yield "model.lora.rank=16", changed("model", lora=LoraConfig(rank=16))
    yield "learner.recompute=true", changed("learner", recompute=True)
    yield "model.precision=bf16", changed("model", precision="bf16")
    for section, key, value in [
        ("learner", "micro_batch_tokens", context),
        ("learner", "workers", 1),
        ("generator", "cache_tokens", max(context, recipe.generator.cache_tokens // 2)),
        ("generator", "workers", 1),
    ]:
        if not (section == "learner" and key == "workers" and recipe.model.device == "cuda"):
            yield f"{section}.{key}={value}", changed(section, **{key: value})
