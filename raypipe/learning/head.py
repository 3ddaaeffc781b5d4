"""The output layer and its softmax, a chunk of rows at a time, so that no pack's logits are ever whole."""

from typing import Any

import torch
from torch import Tensor, nn


class Head(nn.Module):
    """The chunks are within one call: ZeRO-3 gathers weights at each, and ranks differ in their number."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.vocabulary = linear.weight, linear.bias, linear.out_features

    def forward(
        self, states: Tensor, rows: Tensor, labels: Tensor, temperature: float, size: int
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each label after its row of `states`, and that row's entropy."""
        return _Chunked.apply(states, self.weight, self.bias, rows, labels, temperature, size)


class _Chunked(torch.autograd.Function):
    """It keeps no logits. The backward pass makes them again, and turns them into their gradient in place."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        labels: Tensor,
        temperature: float,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        chosen = torch.zeros(len(rows), device=rows.device)
        entropies = torch.zeros(len(states), device=rows.device)
        for start in range(0, len(states), size):
            logprobs = _logits(states[start : start + size], weight, bias, temperature).log_softmax(-1)
            (inside,) = torch.where(rows // size == start // size)
            chosen[inside] = logprobs[rows[inside] - start, labels[inside]]
            entropies[start : start + size] = -logprobs.exp().mul_(logprobs).sum(-1)
        context.set_materialize_grads(False)
        context.save_for_backward(states, weight, bias, rows, labels, entropies)
        context.settings = temperature, size
        return chosen, entropies[rows]

    @staticmethod
    def backward(context: Any, by_logprob: Tensor | None, by_entropy: Tensor | None) -> tuple[Any, ...]:
        (states, weight, bias, rows, labels, entropies), (temperature, size) = (
            context.saved_tensors,
            context.settings,
        )
        by_logprob = entropies.new_zeros(len(rows)) if by_logprob is None else by_logprob / temperature
        pull = torch.zeros_like(entropies).index_add_(0, rows, -by_logprob)
        if by_entropy is not None:
            by_entropy = torch.zeros_like(entropies).index_add_(0, rows, -by_entropy / temperature)
        _, trains_weight, trains_bias = context.needs_input_grad[:3]
        by_states = torch.empty_like(states)
        by_weight = torch.zeros_like(weight) if trains_weight else None
        by_bias = torch.zeros_like(bias) if trains_bias else None
        for start in range(0, len(states), size):
            chunk = slice(start, start + size)
            logits = _logits(states[chunk], weight, bias, temperature)
            # d log p(label) = [label] - p, and d entropy = -p (log p + entropy).
            factor = pull[chunk, None]
            if by_entropy is not None:
                factor = (
                    logits.log_softmax(-1)
                    .add_(entropies[chunk, None])
                    .mul_(by_entropy[chunk, None])
                    .add_(factor)
                )
            gradient = logits.softmax(-1).mul_(factor)
            (inside,) = torch.where(rows // size == start // size)
            gradient.index_put_((rows[inside] - start, labels[inside]), by_logprob[inside], accumulate=True)
            gradient = gradient.to(states.dtype)
            by_states[chunk] = gradient @ weight
            if by_weight is not None:
                by_weight.addmm_(gradient.T, states[chunk])
            if by_bias is not None:
                by_bias += gradient.sum(0)
        return by_states, by_weight, by_bias, None, None, None, None


def _logits(states: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    return nn.functional.linear(states, weight, bias).float().div_(temperature)
