"""Choosing the next token."""

import torch
from torch import Tensor

from raypipe.errors import RunError


def restrict(logits: Tensor, allowed: list[tuple[int, ...]]) -> Tensor:
    """In place. A row that names no tokens keeps them all."""
    for row, tokens in enumerate(allowed):
        if tokens:
            kept = logits[row, list(tokens)]
            logits[row] = -torch.inf
            logits[row, list(tokens)] = kept
    return logits


def sample(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each row. Temperature 0 takes the likeliest.

    Each row inverts its distribution at its own uniform number, so its draw owes nothing to the others.
    """
    temperature = logits.new_tensor(temperatures)[:, None]
    greedy = temperature == 0
    logprobs = torch.log_softmax(logits / temperature.masked_fill(greedy, 1), dim=-1)
    if greedy.all():
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        # In float32 the sum would swallow the unlikely tokens near its end.
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)
        if greedy.any():
            tokens = torch.where(greedy, logprobs.argmax(-1, keepdim=True), tokens)
    chosen = logprobs.gather(1, tokens)
    if not chosen.isfinite().all():
        raise RunError("The model's logits are not finite: its weights are damaged. Try a lower learner.lr.")
    return tokens.flatten().tolist(), chosen.flatten().tolist()
