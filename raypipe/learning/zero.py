"""DeepSpeed's ZeRO optimiser, behind the few calls that the learner needs."""

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from raypipe.config.recipe import LearnerConfig
from raypipe.errors import InputError

_MOMENTS = ("exp_avg", "exp_avg_sq")
_BUCKET_ELEMENTS = 50_000_000


class ZeroOptimizer:
    """AdamW over fp32 master weights, sharded over the ranks of torch's default process group.

    Every rank must make the same calls, in the same order.
    """

    def __init__(self, module: nn.Module, config: LearnerConfig) -> None:
        first = next(module.parameters())
        is_bf16 = first.dtype == torch.bfloat16
        os.environ["DS_ACCELERATOR"] = first.device.type  # Read on import; DeepSpeed would otherwise guess.
        os.environ.setdefault("LOCAL_RANK", "0")
        import deepspeed

        # This optional extension is compiled at start-up, which takes a minute and needs a compiler.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._fragments = deepspeed.utils
        self._parameters = dict(module.named_parameters())
        self._adam = torch.optim.AdamW(module.parameters(), weight_decay=config.weight_decay, fused=True)
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self.engine: Any = deepspeed.initialize(
            model=module,
            optimizer=self._adam,
            config={
                "train_micro_batch_size_per_gpu": 1,
                "managed_gradient_accumulation": False,
                "gradient_clipping": config.grad_clip,
                "bf16": {"enabled": is_bf16, "immediate_grad_update": True},
                "data_types": {"grad_accum_dtype": "fp32"},
                "zero_optimization": {"stage": 1, "reduce_bucket_size": _BUCKET_ELEMENTS},
                "steps_per_print": 2**62,
            },
        )[0]
        if is_bf16 and dist.get_world_size() == 1:
            self.engine.enable_backward_allreduce = False  # It would only copy the whole gradient and back.
        # DeepSpeed casts buffers too, and rotary frequencies in bf16 are not the sampler's.
        for name, buffer in module.named_buffers():
            buffer.data = buffers[name]

    def backward(self, loss: Tensor) -> None:
        """Add to the gradient, which is the sum over all calls on all ranks."""
        self.engine.backward(loss * dist.get_world_size())  # DeepSpeed averages over the ranks.

    def step(self, lr: float) -> float | None:
        """Returns the gradient's norm, or None if it was not finite and nothing was changed."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self.engine.step()
        norm = float(self.engine.get_global_grad_norm())
        return norm if math.isfinite(norm) else None

    def forget_moments(self) -> None:
        for state in self._adam.state.values():
            for value in state.values():
                value.zero_()

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, one at a time, that owe nothing to the number of ranks."""
        updates = max((int(state["step"]) for state in self._adam.state.values()), default=0)
        yield "updates", torch.tensor(updates)
        for name, parameter in self._parameters.items():
            yield f"weights/{name}", self._fragments.safe_get_full_fp32_param(parameter)
            for moment in _MOMENTS if updates else ():
                yield f"{moment}/{name}", self._fragments.safe_get_full_optimizer_state(parameter, moment)

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        # DeepSpeed creates the moments at the first update, so make one that changes no weight.
        self.backward(sum((parameter.sum() * 0 for parameter in self._parameters.values()), torch.zeros(())))
        self.step(lr=0.0)
        self.forget_moments()
        missing = set(self._parameters)
        for key, value in tensors:
            kind, _, name = key.partition("/")
            if kind == "updates":
                for state in self._adam.state.values():
                    state["step"].fill_(value.item())
                continue
            parameter = self._parameters.get(name)
            if parameter is None or parameter.shape != value.shape:
                raise InputError(f"The checkpoint is of another model: {name} does not fit.")
            value = value.to(parameter.device)
            if kind == "weights":
                self._fragments.safe_set_full_fp32_param(parameter, value)
                parameter.data.copy_(value)
                missing.remove(name)
            else:
                self._fragments.safe_set_full_optimizer_state(parameter, value, kind)
        if missing:
            raise InputError(f"The checkpoint is of another model: it lacks {min(missing)}.")
