"""The loss of each written token: a clipped policy term, corrected for the sampler, with KL and entropy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:  # The GPU tests run where only torch and transformers are installed.
    from raypipe.config.method import LossConfig

_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class Tokens:
    """One entry for each written token of each path. Only the first two carry a gradient."""

    logprobs: Tensor
    entropies: Tensor
    old_logprobs: Tensor  # the learner's, at the start of the step
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor


def token_losses(tokens: Tokens, config: "LossConfig") -> tuple[Tensor, dict[str, Tensor]]:
    """The losses, and figures to report, all by token."""
    mismatch = _log_ratio(tokens.old_logprobs, tokens.sampler_logprobs).exp()
    importance = mismatch.clamp(max=config.importance_cap)
    if config.importance_band:
        low, high = config.importance_band
        importance = importance * ((low <= mismatch) & (mismatch <= high))

    advantages = tokens.advantages
    ratio = _log_ratio(tokens.logprobs, tokens.old_logprobs).exp()
    # The pessimistic choice of PPO, written by sign: a gain is bounded above, a loss on both sides.
    bounded = torch.where(
        advantages >= 0,
        ratio.clamp(max=1 + config.clip_high),
        ratio.clamp(1 - config.clip_low, config.dual_clip),
    )
    losses = -importance * bounded * advantages
    figures = {
        "policy_loss": losses,
        "entropy": tokens.entropies,
        "surprisal": -tokens.logprobs,
        "sampler_gap": (tokens.old_logprobs - tokens.sampler_logprobs).abs(),
        "importance": mismatch,
        "importance_cut": importance != mismatch,
        "clipped": (bounded != ratio) & (bounded != config.dual_clip),
        "dual_clipped": (advantages < 0) & (ratio > config.dual_clip),
    }
    if tokens.reference_logprobs is not None:
        distance = _log_ratio(tokens.reference_logprobs, tokens.logprobs)
        figures["kl"] = (distance.expm1() - distance).clamp(max=_MAX_KL)
        losses = losses + config.kl * figures["kl"]
    if config.entropy:
        losses = losses - config.entropy * tokens.entropies
    return losses, {name: value.detach().float() for name, value in figures.items()}


def _log_ratio(above: Tensor, below: Tensor) -> Tensor:
    return (above - below).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
