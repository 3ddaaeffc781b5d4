"""Sampling the next token. On a GPU, the host waits only once for each batch, to read the result."""

import math
from typing import Annotated

import torch
from torch import Tensor

from raypipe.util.errors import RunError

_CHUNK = 256


def restrict(
    logits: Annotated[Tensor, "batch vocab"], allowed: list[tuple[int, ...]]
) -> Annotated[Tensor, "batch vocab"]:
    """Mask each row's logits, in place, to its allowed tokens. An empty tuple allows every token."""
    if pairs := [(row, token) for row, tokens in enumerate(allowed) for token in tokens]:
        rows, tokens = torch.tensor(pairs).to(logits.device, non_blocking=True).unbind(1)
        restricted = torch.tensor([row for row, each in enumerate(allowed) if each])
        kept = logits[rows, tokens]
        logits.index_fill_(0, restricted.to(logits.device, non_blocking=True), -torch.inf)
        logits[rows, tokens] = kept
    return logits


def sample(
    logits: Annotated[Tensor, "batch vocab"], temperatures: list[float], uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """Return a sampled token and its log-probability for each row. Temperature 0 is greedy.

    Each row inverts its CDF at its own uniform number, so its draw does not depend on the other rows.
    """
    temperature = torch.tensor(temperatures, dtype=logits.dtype)[:, None]
    greedy = temperature == 0  # It stays on the host, where testing it does not wait for the device.
    divisor = temperature.masked_fill(greedy, 1).to(logits.device, non_blocking=True)
    logprobs = torch.log_softmax(logits / divisor, dim=-1)
    if greedy.all():
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        # Pick a chunk, then a token in it: a cumsum over the vocabulary would cost more than the softmax.
        chunks = torch.nn.functional.pad(logprobs.exp(), (0, -logits.shape[1] % _CHUNK)).unflatten(
            1, (-1, _CHUNK)
        )
        points = torch.tensor(uniforms, dtype=torch.float64).to(logits.device, non_blocking=True)[:, None]
        chunk, points = _inverse_cdf(chunks.sum(-1), points)
        offset, _ = _inverse_cdf(chunks.take_along_dim(chunk[:, :, None], dim=1)[:, 0], points)
        tokens = (chunk * _CHUNK + offset).clamp_(max=logits.shape[1] - 1)
        if greedy.any():
            is_greedy = greedy.to(logits.device, non_blocking=True)
            tokens = torch.where(is_greedy, logprobs.argmax(-1, keepdim=True), tokens)
    ids, chosen = torch.cat([tokens.double(), logprobs.gather(1, tokens).double()], dim=1).cpu().T.tolist()
    if not all(map(math.isfinite, chosen)):
        raise RunError("The model's logits are not finite: its weights are damaged. Try a lower learner.lr.")
    return list(map(int, ids)), chosen


def _inverse_cdf(
    weights: Annotated[Tensor, "batch choices"], uniforms: Annotated[Tensor, "batch 1"]
) -> tuple[Annotated[Tensor, "batch 1"], Annotated[Tensor, "batch 1"]]:
    """Return the index whose CDF interval holds each row's number, and the fractional position within it."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)  # float32 would lose small weights near the end.
    points = uniforms.clamp(0, 1 - 1e-15) * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, points, right=True).clamp_(max=weights.shape[1] - 1)
    return index, 1 - (cumulative.gather(1, index) - points) / weights.gather(1, index)
