"""The output layer and its softmax, computed in chunks so that a pack's full logits never exist at once."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from raypipe.models.architectures import LogitTransform


class Head(nn.Module):
    """The model's output layer, fused with the log-softmax.

    The loop over chunks is inside one call, because ZeRO-3 gathers the weights at every call and the ranks
    have different numbers of chunks.
    """

    def __init__(self, linear: nn.Linear, transform: LogitTransform | None = None) -> None:
        super().__init__()
        self._transform = transform or LogitTransform()
        self.weight, self.bias, self.vocabulary = linear.weight, linear.bias, linear.out_features

    def forward(
        self,
        states: Annotated[Tensor, "sources hidden"],
        rows: Annotated[Tensor, "written"],
        labels: Annotated[Tensor, "written"],
        temperature: float,
        size: int,
    ) -> tuple[Annotated[Tensor, "written"], Annotated[Tensor, "written"]]:
        """Return each label's log-probability and the entropy of the distribution that predicts it.

        `labels[i]` is predicted from `states[rows[i]]`. `size` is the number of states in a chunk.
        `rows` is on the host, so that finding each chunk's labels never waits for a GPU.
        """
        chunk_of = rows // size
        counts = chunk_of.bincount(minlength=-(-len(states) // size)).tolist()
        by_chunk = chunk_of.argsort(stable=True).to(states.device, non_blocking=True).split(counts)
        rows = rows.to(states.device, non_blocking=True)
        return _ChunkedLogprobs.apply(
            states, self.weight, self.bias, rows, labels, by_chunk, temperature, size, self._transform
        )


def whole_logprobs(
    logits: Annotated[Tensor, "sources vocab"],
    rows: Annotated[Tensor, "written"],
    labels: Annotated[Tensor, "written"],
    temperature: float,
) -> tuple[Annotated[Tensor, "written"], Annotated[Tensor, "written"]]:
    """Return what `Head` does, from logits that the model has computed itself."""
    logprobs = (logits.float() / temperature).log_softmax(-1)
    # A model may rule out a token with a logit of minus infinity, which would make the entropy NaN.
    entropies = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(logprobs.dtype).min)).sum(-1)
    return logprobs[rows, labels], entropies[rows]


class _ChunkedLogprobs(torch.autograd.Function):
    """The autograd function of `Head`. It saves no logits: the backward pass recomputes them by chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Annotated[Tensor, "sources hidden"],
        weight: Annotated[Tensor, "vocab hidden"],
        bias: Annotated[Tensor, "vocab"] | None,
        rows: Annotated[Tensor, "written"],
        labels: Annotated[Tensor, "written"],
        by_chunk: tuple[Annotated[Tensor, "in_chunk"], ...],  # indices into `rows` and `labels`
        temperature: float,
        chunk_size: int,
        transform: LogitTransform,
    ) -> tuple[Annotated[Tensor, "written"], Annotated[Tensor, "written"]]:
        label_logprobs = torch.zeros(len(rows), device=rows.device)
        entropies = torch.zeros(len(states), device=rows.device)
        for start, in_chunk in zip(range(0, len(states), chunk_size), by_chunk, strict=True):
            chunk = slice(start, start + chunk_size)
            logprobs = _logits(states[chunk], weight, bias, temperature, transform).log_softmax(-1)
            label_logprobs[in_chunk] = logprobs[rows[in_chunk] - start, labels[in_chunk]]
            entropies[chunk] = -logprobs.exp().mul_(logprobs).sum(-1)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, weight, bias, rows, labels, entropies)
        ctx.settings = by_chunk, temperature, chunk_size, transform
        return label_logprobs, entropies[rows]

    @staticmethod
    def backward(
        ctx: Any,
        grad_logprob: Annotated[Tensor, "written"] | None,
        grad_entropy: Annotated[Tensor, "written"] | None,
    ) -> tuple[Tensor | None, ...]:
        states, weight, bias, rows, labels, entropies = ctx.saved_tensors
        by_chunk, temperature, chunk_size, transform = ctx.settings
        grad_logprob = entropies.new_zeros(len(rows)) if grad_logprob is None else grad_logprob / temperature
        softmax_coef = torch.zeros_like(entropies).index_add_(0, rows, -grad_logprob)
        if grad_entropy is not None:
            grad_entropy = torch.zeros_like(entropies).index_add_(0, rows, -grad_entropy / temperature)
        _, trains_weight, trains_bias = ctx.needs_input_grad[:3]
        grad_states = torch.empty_like(states)
        grad_weight = torch.zeros_like(weight) if trains_weight else None
        grad_bias = torch.zeros_like(bias) if trains_bias else None
        for start, in_chunk in zip(range(0, len(states), chunk_size), by_chunk, strict=True):
            chunk = slice(start, start + chunk_size)
            logits = _logits(states[chunk], weight, bias, temperature, transform)
            # d log p(label) / d logits = one_hot(label) - p, and d entropy / d logits = -p (log p + entropy).
            coef = softmax_coef[chunk, None]
            if grad_entropy is not None:
                coef = (
                    logits.log_softmax(-1)
                    .add_(entropies[chunk, None])
                    .mul_(grad_entropy[chunk, None])
                    .add_(coef)
                )
            grad_logits = logits.softmax(-1).mul_(coef)
            grad_logits.index_put_(
                (rows[in_chunk] - start, labels[in_chunk]), grad_logprob[in_chunk], accumulate=True
            )
            if transform.cap:  # d tanh(x) / dx = 1 - tanh(x)^2
                grad_logits *= logits.mul_(temperature / transform.cap).square_().neg_().add_(1)
            if transform.scale != 1:
                grad_logits *= transform.scale
            grad_logits = grad_logits.to(states.dtype)
            grad_states[chunk] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, states[chunk])
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
        return grad_states, grad_weight, grad_bias, None, None, None, None, None, None


def _logits(
    states: Annotated[Tensor, "chunk hidden"],
    weight: Annotated[Tensor, "vocab hidden"],
    bias: Annotated[Tensor, "vocab"] | None,
    temperature: float,
    transform: LogitTransform,
) -> Annotated[Tensor, "chunk vocab"]:
    return transform.apply_(nn.functional.linear(states, weight, bias).float()).div_(temperature)
