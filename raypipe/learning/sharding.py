"""Putting a model's parameters on the learner's device, whole or sharded, and under a DeepSpeed engine.

At ZeRO stage 3 these calls are collectives: all ranks must make the same ones, in the same order.
"""

import gc
import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from raypipe.config.roles import LearnerConfig
from raypipe.learning.scorer import Scorer
from raypipe.models.streaming import Place

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

_BUCKET_ELEMENTS = 50_000_000


def placement(config: LearnerConfig, device: str) -> Place | None:
    """Return what puts a newly loaded parameter where the learner keeps it, or None if it is there already.

    At stage 3, a parameter then has its shape but not its values until the model is given to a learner.
    """

    def move(parameter: nn.Parameter) -> None:
        parameter.data = parameter.data.to(device)

    def shard(parameter: Any) -> None:
        if not is_sharded(parameter):
            # DeepSpeed overwrites it with rank 0's, and the pages of a mapped file would then stay in memory.
            parameter.data = parameter.data.to(device, copy=True, memory_format=torch.contiguous_format)
            sharder._convert_to_zero_parameters([parameter])
            parameter.data = parameter.new_zeros(()).expand(parameter.ds_shape)

    if config.zero < 3:
        return None if device == "cpu" else move
    settings = _settings(config, device, torch.float32, is_trained=False)  # Each parameter keeps its dtype.
    sharder = import_deepspeed(device).zero.Init(config_dict_or_path=settings)
    return shard


def place_frozen(scorer: Scorer, config: LearnerConfig) -> Callable[..., tuple[Tensor, Tensor]]:
    """Move a frozen model to its device, and return what runs it. Stage 3 keeps only this rank's shard."""
    return make_engine(scorer, config, None) if config.zero == 3 else scorer.to(scorer.device)


def needs_zero(scorer: Scorer, config: LearnerConfig) -> bool:
    """Return whether ZeRO has any work. On one CPU rank in fp32 it only copies the weights and the gradient.

    A deterministic run keeps it all the same, since its sums are in another order.
    """
    is_alone = dist.get_world_size() == 1 and scorer.device == "cpu" and scorer.model.dtype == torch.float32
    return (
        not is_alone
        or config.zero > 1
        or config.offload != "none"
        or torch.are_deterministic_algorithms_enabled()
    )


def make_engine(
    scorer: Scorer, config: LearnerConfig, adam: torch.optim.Optimizer | None
) -> "DeepSpeedEngine":
    """Return the DeepSpeed engine that runs the scorer, and trains it if there is an optimizer."""
    deepspeed = import_deepspeed(scorer.device)
    settings = _settings(config, scorer.device, scorer.model.dtype, is_trained=adam is not None)
    if not needs_zero(scorer, config):  # `ZeroOptimizer.step` then clips the gradient.
        settings |= {"zero_optimization": {"stage": 0}, "gradient_clipping": 0}
    buffers = {name: buffer.clone() for name, buffer in scorer.named_buffers()}
    if config.zero == 3:
        for parameter in filter(is_sharded, scorer.parameters()):  # Drop the shapes that `placement` kept.
            parameter.data = parameter.new_empty(0)
        if config.offload == "all":
            _cast_parameters(scorer, scorer.model.dtype)
        # Each other tensor goes to the device and is sharded before the next.
        deepspeed.zero.Init(module=scorer, config_dict_or_path=settings)
        _gather_by_layer(scorer)
    gc.freeze()  # In bf16 DeepSpeed runs gc.collect() four times, which takes seconds over all our imports.
    try:
        engine = deepspeed.initialize(model=scorer, optimizer=adam, config=settings)[0]
    finally:
        gc.unfreeze()
    # Undo DeepSpeed's cast of the buffers: rotary frequencies in bf16 would differ from the sampler's.
    for name, buffer in scorer.named_buffers():
        buffer.data = buffers[name].to(scorer.device)
    return engine


def overwrite(parameter: nn.Parameter, value: Tensor) -> None:
    """Copy a full tensor into a parameter, which may be sharded."""
    with gathered(parameter, is_changed=True):
        parameter.data.copy_(value)


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def gathered(parameter: nn.Parameter, is_changed: bool = False) -> AbstractContextManager[None]:
    """Return a context in which the parameter is whole. If `is_changed`, rank 0's new values are kept."""
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters([parameter], 0 if is_changed else None, enabled=is_sharded(parameter))


def import_deepspeed(device: str) -> ModuleType:
    """Import DeepSpeed, configured for `device`."""
    os.environ["DS_ACCELERATOR"] = device  # Read on import; DeepSpeed would otherwise guess.
    os.environ.setdefault("LOCAL_RANK", "0")
    import deepspeed

    # This optional extension is compiled at start-up, which takes a minute and needs a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def set_collective_timeout(device: str, seconds: float) -> None:
    """Set how long a rank waits for the others in DeepSpeed's own process group. Call before loading a model.

    DeepSpeed would make that group with the default timeout, which on GPUs is 10 minutes.
    """
    deepspeed = import_deepspeed(device)
    deepspeed.utils.groups._WORLD_GROUP = dist.new_group(timeout=timedelta(seconds=seconds))


def _cast_parameters(scorer: Scorer, dtype: torch.dtype) -> None:
    """Cast the parameters that a model keeps in fp32, such as routers. Offloaded shards share one buffer."""
    parameter: Any
    for parameter in scorer.parameters():
        for tensor in (parameter, parameter.ds_tensor) if is_sharded(parameter) else (parameter,):
            tensor.data = tensor.data.to(dtype)


def _gather_by_layer(scorer: Scorer) -> None:
    """Make stage 3 gather a decoder layer's weights, and reduce their gradients, all at once.

    The ranks then stay in step whichever experts they use, and a module may read the weights of another.
    """
    uses = _uses(scorer)
    for layer in scorer.modules():
        # A weight that another layer shares would be reduced before that layer had added its gradient.
        if isinstance(layer, GradientCheckpointingLayer) and _uses(layer).items() <= uses.items():
            import_deepspeed(scorer.device).utils.set_z3_leaf_module(layer, True)
            layer.register_forward_pre_hook(_require_input_gradient, with_kwargs=True)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _require_input_gradient(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass the hidden states by position, and make them require a gradient, as under LoRA they may not.

    DeepSpeed reduces a layer's gradients once such an input has one, or else before they are computed.
    """
    states, *others = args or (kwargs.pop("hidden_states"),)
    if not states.requires_grad:
        states = states.detach().requires_grad_(torch.is_grad_enabled())
    return (states, *others), kwargs


def _settings(config: LearnerConfig, device: str, dtype: torch.dtype, is_trained: bool) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.zero,
        "reduce_bucket_size": _BUCKET_ELEMENTS,
        # At stage 2 the gradient is reduced after every pack. Send each part only to the rank that keeps it,
        # and on a GPU do so while the backward pass goes on. DeepSpeed allows that at no other stage.
        "use_multi_rank_bucket_allreduce": config.zero != 2,
        "overlap_comm": config.zero == 2 and config.offload == "none" and device == "cuda",
    }
    if config.offload != "none" and is_trained:
        zero["offload_optimizer"] = {"device": "cpu"}
    if config.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.grad_clip,
        "bf16": {"enabled": dtype == torch.bfloat16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on a CPU, and needs no compiler.
        "steps_per_print": 2**62,
    }
