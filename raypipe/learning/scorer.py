"""The log-probabilities of a pack's written tokens, through transformers' own model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from raypipe.learning.packing import Pack
from raypipe.models import has_only_attention

_LOGITS_A_CHUNK = 1 << 23
# On a CPU, plain attention trains faster than the fused kernel, and up to here its memory is small.
_LONGEST_EAGER = 512


class Scorer(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model.eval()  # Dropout stays off.
        self._fused_attention = "sdpa" if model._supports_sdpa else "eager"
        window = getattr(model.config, "sliding_window", None) or float("inf")
        # The longest path that the tree mask serves exactly.
        self.longest_shared = window if has_only_attention(type(model), model.config) else 0

    def train(self, mode: bool = True) -> "Scorer":
        return self

    def forward(self, pack: Pack, temperature: float, train_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """A log-probability and an entropy for each written token of each path."""
        device = self.model.device
        is_small = device.type == "cpu" and len(pack.tokens) <= _LONGEST_EAGER
        self.model.set_attn_implementation("eager" if is_small else self._fused_attention)
        hidden = self.model.base_model(
            input_ids=torch.tensor([pack.tokens], device=device),
            position_ids=torch.tensor([pack.positions], device=device),
            attention_mask=None if pack.is_chain() else self._tree_mask(pack),
            use_cache=False,
        ).last_hidden_state[0]

        # Only places that predict a written token reach the output layer: each once, a chunk at a time.
        places, rows = torch.tensor(pack.sources, device=device).unique(return_inverse=True)
        labels = torch.tensor(pack.labels(), device=device)
        logprobs, entropies = torch.zeros(len(rows), device=device), torch.zeros(len(rows), device=device)
        head: Any = self.model.get_output_embeddings()
        size = max(1, _LOGITS_A_CHUNK // head.out_features)
        for number, states in enumerate(hidden[places].split(size)):
            (inside,) = torch.where(rows // size == number)
            arguments = (head, states, rows[inside] % size, labels[inside], temperature, train_entropy)
            logprobs[inside], entropies[inside] = checkpoint(_score_chunk, *arguments, use_reentrant=False)
        return logprobs, entropies

    def _tree_mask(self, pack: Pack) -> Tensor:
        ends = torch.tensor(pack.subtree_ends(), device=self.model.device)
        keys = torch.arange(len(ends), device=ends.device)
        hidden = (keys > keys[:, None]) | (keys[:, None] >= ends)
        dtype = self.model.dtype
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[None, None]


def _score_chunk(
    head: nn.Module, states: Tensor, rows: Tensor, labels: Tensor, temperature: float, train_entropy: bool
) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(head(states).float() / temperature, dim=-1)
    chosen = logprobs[rows, labels]
    if not train_entropy:
        logprobs = logprobs.detach()
    return chosen, -(logprobs.exp() * logprobs).sum(-1)[rows]
