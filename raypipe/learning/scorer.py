"""Computes the log-probabilities of a pack's written tokens, with transformers' own model code."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from raypipe.learning import flex_attention, tree_attention
from raypipe.learning.head import Head, whole_logprobs
from raypipe.learning.packing import Pack
from raypipe.learning.shortcuts import Shortcuts, exact_shortcuts, possible_shortcuts
from raypipe.learning.tree_masks import block_mask, dense_mask
from raypipe.models.architectures import (
    LogitTransform,
    adapted_parameters,
    attention_windows,
    decoder_of,
    set_attention,
)
from raypipe.models.miniature import miniature

_LOGITS_PER_CHUNK = 1 << 23
_LOGITS_PER_GPU_CHUNK = 1 << 27
# On a CPU, plain matmuls train faster than the fused kernel, and need little memory up to this depth.
_MAX_UNFUSED_DEPTH = 1024
# The determinism check is off because it compares shapes, and ZeRO-3 empties a weight between uses.
_recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")
_Scores = tuple[Annotated[Tensor, "written"], Annotated[Tensor, "written"]]
_verdicts: dict[tuple[type, str, Shortcuts], Shortcuts] = {}


class Scorer(nn.Module):
    """A causal language model that scores packs.

    It computes on `device`, but the caller, which may shard the weights, must move them there.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        device: str = "cpu",
        attention: str = "auto",
        recompute: bool = False,
        shortcuts: Shortcuts | None = None,
    ) -> None:
        """Wrap `model`. By default, take the shortcuts that are exact for its miniature."""
        super().__init__()
        self.model = model.eval()  # Dropout stays off.
        self.device = device
        self.shortcuts = expected_shortcuts(model, device, attention) if shortcuts is None else shortcuts
        if Shortcuts.FUSED_HEAD in self.shortcuts:
            self._head = Head(model.get_output_embeddings(), LogitTransform.of(model.config))
        self._windows = attention_windows(model.config)
        # transformers' own gradient checkpointing works only in training mode, which would turn dropout on.
        # An adapter on experts would otherwise keep a whole copy of them for the backward pass.
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and (recompute or adapted_parameters(layer)):
                layer.forward = partial(_recomputed, layer.forward)

    def train(self, mode: bool = True) -> "Scorer":
        """Do nothing, so that the model stays in eval mode and dropout stays off."""
        return self

    @torch.no_grad()
    def confirm(self, run: Callable[[Pack], Annotated[Tensor, "written"]]) -> dict[Shortcuts, str]:
        """Drop each shortcut that is not exact for these weights, and return why. `run` calls this scorer."""

        def score(pack: Pack, shortcuts: Shortcuts) -> list[float]:
            self.shortcuts = shortcuts
            return run(pack).tolist()

        self.shortcuts, faults = exact_shortcuts(self.model, self.shortcuts, score)
        return faults

    def forward(self, pack: Pack, temperature: float, train_entropy: bool = False) -> _Scores:
        """Return each written token's log-probability and entropy, path by path."""
        inputs, indices = self._as_tree(pack) if Shortcuts.TREES in self.shortcuts else self._as_rows(pack)
        # Only tokens that predict a written token reach the softmax, and each only once.
        sources, rows = torch.tensor(indices).unique(return_inverse=True)
        sources, labels = sources.to(self.device, non_blocking=True), self._tensor(pack.labels())
        if Shortcuts.FUSED_HEAD in self.shortcuts:
            states = decoder_of(self.model)(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
            max_logits = _LOGITS_PER_GPU_CHUNK if states.is_cuda else _LOGITS_PER_CHUNK
            chunk_size = max(1, max_logits // self._head.vocabulary)
            logprobs, entropies = self._head(states[sources], rows, labels, temperature, chunk_size)
        else:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            logprobs, entropies = whole_logprobs(logits[sources], rows.to(self.device), labels, temperature)
        return logprobs, entropies if train_entropy else entropies.detach()

    def _as_rows(self, pack: Pack) -> tuple[dict[str, Any], list[int]]:
        """Return the model's inputs with a row for each path, and each written token's source among them."""
        set_attention(self.model, self._dense_attention)
        # A causal model never sees what follows a token, so padding on the right needs no mask.
        rows = [self._tensor(path.tokens[:-1]) for path in pack.paths]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        sources = [row * ids.shape[1] + at - 1 for row, path in enumerate(pack.paths) for at in path.written]
        return {"input_ids": ids}, sources

    def _as_tree(self, pack: Pack) -> tuple[dict[str, Any], list[int]]:
        """Return the model's inputs as one masked row, and each written token's source in it."""
        size, has_sdpa = len(pack.tokens), Shortcuts.SDPA in self.shortcuts
        uses_flex = Shortcuts.FLEX in self.shortcuts and not (has_sdpa and pack.is_chain())
        padding = flex_attention.padding_for(size) if uses_flex else 0  # Padding attends only to itself.
        positions = self._tensor(pack.positions + [0] * padding)
        inputs: dict[str, Any] = {
            "input_ids": self._tensor(pack.tokens + [0] * padding)[None],
            "position_ids": positions[None],
        }
        attention = self._dense_attention
        if Shortcuts.BLOCKS in self.shortcuts and not (
            has_sdpa and max(pack.positions) >= _MAX_UNFUSED_DEPTH
        ):
            attention = tree_attention.NAME
            inputs["tree_plan"] = tree_attention.TreePlan.of(pack, self.model.dtype, self._windows)
            inputs["attention_mask"] = torch.empty(1, 1, 0, 0)  # Unused, but transformers then makes none.
        elif uses_flex:
            attention = flex_attention.NAME
            ends = self._tensor([*pack.subtree_ends(), *range(size + 1, size + padding + 1)])
            inputs["attention_mask"] = self._by_layer_type(partial(block_mask, ends, positions))
        elif not pack.is_chain():
            mask = partial(dense_mask, self._tensor(pack.subtree_ends()), positions, dtype=self.model.dtype)
            inputs["attention_mask"] = self._by_layer_type(mask)
        set_attention(self.model, attention)
        return inputs, pack.sources

    def _by_layer_type(self, make_mask: Callable[[int | None], Any]) -> Any:
        """Return the mask for the model's window, or one for each layer type if only some have a window."""
        masks = {
            "sliding_attention" if window else "full_attention": make_mask(window)
            for window in set(self._windows)
        }
        return masks if len(masks) > 1 else masks.popitem()[1]

    @property
    def _dense_attention(self) -> str:
        return "sdpa" if Shortcuts.SDPA in self.shortcuts else "eager"

    def _tensor(self, values: list[int]) -> Annotated[Tensor, "values"]:
        return torch.tensor(values).to(self.device, non_blocking=True)


def expected_shortcuts(model: PreTrainedModel, device: str, attention: str) -> Shortcuts:
    """Return the shortcuts that are exact for the model's miniature. The model needs no weights."""
    possible = possible_shortcuts(model, device, attention)
    if (key := (type(model), model.config.to_json_string(), possible)) not in _verdicts:
        _verdicts[key] = possible
        if small := miniature(model):
            # FlexAttention takes a minute to compile, so it is tried only on the real weights.
            scorer = Scorer(small, shortcuts=possible & ~Shortcuts.FLEX)
            scorer.confirm(lambda pack: scorer(pack, 1.0)[0])
            _verdicts[key] = scorer.shortcuts | (possible & Shortcuts.FLEX)
    return _verdicts[key]
