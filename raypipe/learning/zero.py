"""A wrapper of DeepSpeed's ZeRO, with the few calls that the learner needs.

Every call is a collective over torch's default process group: all ranks must make the same calls, in order.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor

from raypipe.config.roles import LearnerConfig
from raypipe.learning.packing import WEIGHTLESS, Pack, pack_paths
from raypipe.learning.scorer import Scorer
from raypipe.learning.sharding import (
    gathered,
    import_deepspeed,
    is_sharded,
    make_engine,
    needs_zero,
    overwrite,
)
from raypipe.util.errors import InputError

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroOptimizer:
    """AdamW over fp32 master copies of the parameters that require a gradient."""

    def __init__(self, scorer: Scorer, config: LearnerConfig) -> None:
        self._device = scorer.device
        self._parameters = {name: p for name, p in scorer.model.named_parameters() if p.requires_grad}
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._adam = torch.optim.AdamW(
            self._parameters.values(), weight_decay=config.weight_decay, fused=True
        )
        self.engine = make_engine(scorer, config, self._adam)
        self._zero_utils = import_deepspeed(self._device).utils
        self._is_plain, self._grad_clip = not needs_zero(scorer, config), config.grad_clip
        is_bf16 = type(self.engine.optimizer).__name__ == "BF16_Optimizer"
        if dist.get_world_size() == 1 and (is_bf16 or self._is_plain):
            self.engine.enable_backward_allreduce = False  # On one rank it only copies the gradient twice.

    def forward(
        self, pack: Pack, temperature: float, train_entropy: bool = False
    ) -> tuple[Annotated[Tensor, "written"], Annotated[Tensor, "written"]]:
        """Return each written token's log-probability and entropy, by running the scorer under DeepSpeed."""
        return self.engine(pack, temperature, train_entropy)

    def backward(self, loss: Annotated[Tensor, ""]) -> None:
        """Accumulate the loss's gradient. The total is the sum over all calls on all ranks."""
        self.engine.backward(loss * dist.get_world_size())  # DeepSpeed averages over the ranks.

    def step(self, lr: float) -> float | None:
        """Apply the gradient and return its norm. If it is not finite, change nothing and return None."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        if self._is_plain:
            return self._plain_step()
        self.engine.step()
        # After a skipped step, stage 3 still reports the previous step's norm.
        norm = float(self.engine.get_global_grad_norm()) if self.engine.was_step_applied() else math.inf
        return norm if math.isfinite(norm) else None

    def forget_moments(self) -> None:
        """Reset Adam's moments and step count to zero."""
        for state in self._adam.state.values():
            for value in state.values():
                value.zero_()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained parameters, unsharded, one at a time."""
        for name, parameter in self._parameters.items():
            with gathered(parameter):
                full = parameter.detach().clone() if is_sharded(parameter) else parameter.detach()
            yield name, full

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the update count, fp32 weights and moments, one tensor at a time.

        The tensors are unsharded, so they do not depend on the ZeRO stage or the number of ranks.
        """
        yield "updates", torch.tensor(self._updates())
        for name in self._parameters:
            yield from self._gather(name)

    def snapshot_state(self, is_last: bool = False) -> list[tuple[str, Tensor]]:
        """Copy this rank's share of `state` to host memory. Each tensor is in one rank's share, whole.

        At stages 1 and 2 most tensors lie whole on one rank, so only the others are sent between the ranks.
        With `is_last`, no update will follow, so a tensor that is on the host already is not copied.
        """
        rank, sizes = dist.get_rank(), [0] * dist.get_world_size()
        share = [("updates", torch.tensor(self._updates()))] if rank == 0 else []
        for name, owner in zip(self._parameters, self._owners(), strict=True):
            if owner is None:
                owner, tensors = sizes.index(min(sizes)), self._gather(name)
            else:
                tensors = self._local(name) if owner == rank else iter(())
            sizes[owner] += self._shapes[name].numel()
            share += [
                (key, value.detach().to("cpu", copy=not is_last)) for key, value in tensors if owner == rank
            ]
        return share

    def load_state(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Restore what `state` yielded. Raise InputError if it comes from a different model."""
        # DeepSpeed creates the moments at the first update, so make one that changes no weight.
        (pack,) = pack_paths([WEIGHTLESS], budget=1)
        self.backward(self.forward(pack, 1.0)[0].sum() * 0)
        self.step(lr=0.0)
        self.forget_moments()
        missing = set(self._parameters)
        for key, value in tensors:
            kind, _, name = key.partition("/")
            if kind == "updates":
                for state in self._adam.state.values():
                    state["step"].fill_(value.item())
                continue
            if self._shapes.get(name) != value.shape:
                raise InputError(f"The checkpoint is of another model: {name} does not fit.")
            parameter, value = self._parameters[name], value.to(self._device)
            if kind == "weights":
                self._zero_utils.safe_set_full_fp32_param(parameter, value)
                overwrite(parameter, value)
                missing.remove(name)
            elif self._is_plain:
                self._adam.state[parameter][kind].copy_(value)
            else:
                self._zero_utils.safe_set_full_optimizer_state(parameter, value, kind)
        if missing:
            raise InputError(f"The checkpoint is of another model: it lacks {min(missing)}.")

    def _plain_step(self) -> float | None:
        """Step as ZeRO would: clip the gradient, skip it if not finite, and update unused weights too."""
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        # By rows and then in fp64, since one sum in fp32 over a whole embedding loses digits.
        rows = [
            each.grad.norm(dim=-1).flatten() for each in self._parameters.values() if each.grad is not None
        ]
        if not (norm := torch.cat(rows).double().norm()).isfinite():
            self._adam.zero_grad()
            return None
        torch.nn.utils.clip_grads_with_norm_(self._parameters.values(), self._grad_clip, norm)
        self.engine.step()
        return float(norm)

    def _updates(self) -> int:
        return max((int(state["step"]) for state in self._adam.state.values() if state), default=0)

    def _gather(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield a parameter's fp32 value and its moments, assembled from all ranks."""
        parameter = self._parameters[name]
        if self._is_plain:
            yield from ((key, value.clone()) for key, value in self._local(name))
            return
        yield f"weights/{name}", self._zero_utils.safe_get_full_fp32_param(parameter)
        for moment in _MOMENTS if self._updates() else ():
            yield f"{moment}/{name}", self._zero_utils.safe_get_full_optimizer_state(parameter, moment)

    def _local(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the same as `_gather`, for a parameter that this rank owns whole."""
        parameter, moments = self._parameters[name], _MOMENTS if self._updates() else ()
        if self._is_plain:
            yield f"weights/{name}", parameter.detach()
            yield from ((f"{moment}/{name}", self._adam.state[parameter][moment]) for moment in moments)
            return
        fragment, shape = _fragment(parameter), self._shapes[name]
        yield f"weights/{name}", fragment.get_hp_fragment().view(shape)
        for moment in moments:
            yield f"{moment}/{name}", fragment.get_hp_fragment(moment).view(shape)

    def _owners(self) -> list[int | None]:
        """Return the rank that holds all of each parameter's state, or None if it is split."""
        if self._is_plain:
            return [0] * len(self._parameters)
        is_here = [
            (fragment := _fragment(parameter)) is not None
            and fragment.hp_fragment.numel() == parameter.numel()
            for parameter in self._parameters.values()
        ]
        owners = torch.tensor(is_here, device=self._device) * (dist.get_rank() + 1)
        dist.all_reduce(owners)
        return [owner - 1 if owner else None for owner in owners.tolist()]


def _fragment(parameter: Tensor) -> Any:
    """Return DeepSpeed's record of this rank's part of a parameter's state, or None. Stage 3 has none."""
    return getattr(parameter, "_hp_mapping", None)
