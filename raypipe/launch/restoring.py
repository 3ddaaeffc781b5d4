"""Building a learner from a recipe, and restoring it from a checkpoint."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.config.recipe import Recipe
from raypipe.launch.resuming import Start
from raypipe.learning.learner import Learner
from raypipe.learning.sharding import placement, set_collective_timeout
from raypipe.models.loading import load_model
from raypipe.store.checkpoints import Checkpoint
from raypipe.tasks.user_code.loss import PluginLoss
from raypipe.util.cores import CoreShare
from raypipe.util.errors import InputError


def start_learner(recipe: Recipe, start: Start, cores: CoreShare | None = None) -> Learner:
    """Build this rank's learner, and load the checkpoints in `start`. The device must not be `auto`."""
    if recipe.run.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    plugin = PluginLoss(recipe.loss) if recipe.loss.kind == "plugin" else None
    torch.manual_seed(recipe.run.seed)  # A new adapter is random.
    if dist.get_world_size() > 1:
        set_collective_timeout(recipe.model.device, 2 * recipe.run.timeout_s)
    place = placement(recipe.learner, recipe.model.device)
    load = partial(load_model, recipe.model, recipe.env.max_context_tokens, place)
    reference = load() if recipe.loss.kl and not recipe.model.lora else None
    model, temperature = load(), recipe.generator.temperature
    if cores:
        cores.follow(model)
    learner = Learner(model, recipe.learner, recipe.loss, temperature, reference, recipe.model.device, plugin)
    if source := start.checkpoint or start.fork:
        learner.optimizer.load_state(read_together(source, recipe.model.device))
    if start.forgets_moments:
        learner.optimizer.forget_moments()
    if source := start.reference or start.fork:
        learner.set_reference(read_together(source, recipe.model.device, prefix="weights/"))
    return learner


def read_together(checkpoint: Checkpoint, device: str, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield a checkpoint's tensors on every rank, though each file is read by only one.

    Only the tensors whose names start with `prefix` are yielded, without it.
    """
    files, rank, ranks = checkpoint.tensor_files(), dist.get_rank(), dist.get_world_size()
    for start in range(0, len(files), ranks):
        own: dict[str, Tensor] = {}
        listing: list[tuple[str, torch.Size, torch.dtype]] | InputError
        try:
            own = checkpoint.load(files[start + rank]) if start + rank < len(files) else {}
            listing = [
                (key, value.shape, value.dtype) for key, value in own.items() if key.startswith(prefix)
            ]
        except InputError as error:  # Every rank raises it, or the others would wait for this one.
            listing = error
        listings: list[Any] = [None] * ranks
        dist.all_gather_object(listings, listing)
        for reader, listing in enumerate(listings):
            if isinstance(listing, InputError):
                raise listing
            for key, shape, dtype in listing:
                value = (
                    own[key].to(device) if reader == rank else torch.empty(shape, dtype=dtype, device=device)
                )
                dist.broadcast(value, reader)
                yield key.removeprefix(prefix), value
