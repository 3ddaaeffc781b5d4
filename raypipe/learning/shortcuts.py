"""The ways in which the learner saves work, and the trial that finds those which are exact for a model."""

from collections.abc import Callable
from enum import Flag, auto
from functools import partial

import torch
from torch import nn
from torch.utils import _triton
from transformers import PreTrainedModel

from raypipe.learning.packing import Batching, Pack, Path, pack_paths
from raypipe.models.architectures import has_biases, has_only_attention, plain_attention
from raypipe.models.shapes import head_dim, layer_configs
from raypipe.models.trial import fault_of, trial_paths

_MIN_FLEX_HEAD_DIM = 16


class Shortcuts(Flag):
    """A set of departures from the model's own forward pass on one path, in the order that they are tried."""

    NONE = 0
    TREES = auto()  # Paths share their common tokens, under a mask.
    ROWS = auto()  # Paths are the rows of a batch, padded on the right.
    SDPA = auto()  # torch's fused attention replaces the model's eager one.
    FUSED_HEAD = auto()  # `Head` replaces the model's output layer.
    BLOCKS = auto()  # Trees use `tree_attention`, on a CPU.
    FLEX = auto()  # Trees use FlexAttention.

    @property
    def batching(self) -> Batching:
        return "trees" if Shortcuts.TREES in self else "rows" if Shortcuts.ROWS in self else "single"

    def describe(self) -> str:
        """Return what the learner does, as a phrase."""
        batching = {
            "trees": "packs paths into trees",
            "rows": "scores padded batches of paths",
            "single": "scores one path at a time",
        }[self.batching]
        slower = [] if self & (Shortcuts.SDPA | Shortcuts.BLOCKS | Shortcuts.FLEX) else ["eager attention"]
        slower += [] if Shortcuts.FUSED_HEAD in self else ["output layer"]
        return batching + (f", with the model's own {' and '.join(slower)}" if slower else "")


def possible_shortcuts(model: PreTrainedModel, device: str, attention: str) -> Shortcuts:
    """Return the shortcuts that are worth trying, given `learner.attention`."""
    can_flex = model._supports_flex_attn and device == "cuda" and _triton.has_triton()
    can_flex = can_flex and min(map(head_dim, layer_configs(model.config))) >= _MIN_FLEX_HEAD_DIM
    needs_fp32_scores = model._supports_sdpa and model.dtype == torch.bfloat16 and has_biases(model)
    can_use_blocks = model._supports_attention_backend and device == "cpu" and not needs_fp32_scores
    is_possible = {
        Shortcuts.TREES: has_only_attention(type(model), model.config),
        Shortcuts.ROWS: True,
        Shortcuts.SDPA: model._supports_sdpa,
        Shortcuts.FUSED_HEAD: isinstance(model.get_output_embeddings(), nn.Linear),
        Shortcuts.BLOCKS: attention == "auto" and can_use_blocks,
        Shortcuts.FLEX: attention == "flex" or (attention == "auto" and can_flex),
    }
    return Shortcuts(sum(shortcut.value for shortcut, holds in is_possible.items() if holds))


def exact_shortcuts(
    model: PreTrainedModel, candidates: Shortcuts, score: Callable[[Pack, Shortcuts], list[float]]
) -> tuple[Shortcuts, dict[Shortcuts, str]]:
    """Return the candidates with which a small tree still gets its plain scores, and the others' faults."""
    paths = [Path(tokens, list(range(1, len(tokens))), [], advantage=0.0) for tokens in trial_paths(model)]

    def scores(shortcuts: Shortcuts) -> list[float]:
        found: dict[tuple[int, ...], list[float]] = {}
        for pack in pack_paths(paths, budget=1024, batching=shortcuts.batching):
            values = iter(score(pack, shortcuts))
            found |= {tuple(path.tokens): [next(values) for _ in path.written] for path in pack.paths}
        return [value for path in paths for value in found[tuple(path.tokens)]]

    kept = candidates & Shortcuts.SDPA if plain_attention(model) == "sdpa" else Shortcuts.NONE
    expected, faults = scores(kept), {}
    for shortcut in candidates & ~kept:
        if Shortcuts.TREES not in kept and shortcut in Shortcuts.BLOCKS | Shortcuts.FLEX:
            continue
        if fault := fault_of(partial(scores, kept | shortcut), expected, model.dtype):
            faults[shortcut] = fault
        else:
            kept |= shortcut
    return kept, faults
