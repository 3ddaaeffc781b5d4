"""Attention over a pack on a CPU, where each block of tokens meets only itself and its ancestors.

So its cost grows with the depth of the trees, and not with the size of the pack.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from raypipe.learning.packing import Pack

NAME = "raypipe_tree"
_BLOCK = 32


@dataclass(frozen=True)
class TreePlan:
    """Blocks with as many keys lie together, in a band, and are computed in one product."""

    queries: Tensor  # the places, block by block
    keys: Tensor  # the same, for what each block may see
    back: Tensor  # where each place is in `queries`
    masks: list[Tensor]  # for each band: (block, query, key)

    @classmethod
    def of(cls, pack: Pack, dtype: torch.dtype) -> "TreePlan":
        size = len(pack.tokens)
        bands: dict[int, list[list[int]]] = defaultdict(list)
        trail: list[int] = []
        for place, depth in enumerate(pack.positions):
            del trail[depth:]
            if place % _BLOCK == 0:  # No later token of the block has other ancestors outside it.
                seen = [*range(place, place + _BLOCK), *trail, *[size] * (-depth % _BLOCK)]
                bands[len(seen)].append(seen)
            trail.append(place)
        ends, masks = torch.tensor([*pack.subtree_ends(), 0]), []
        keys = [torch.tensor(blocks).clamp(max=size) for blocks in bands.values()]  # `size` is padding.
        queries = [band[:, :_BLOCK].clamp(max=size - 1) for band in keys]
        for query, key in zip(queries, keys, strict=True):
            hidden = (key[:, None] > query[:, :, None]) | (query[:, :, None] >= ends[key][:, None])
            masks.append(torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
        order, places = (torch.cat([band.flatten() for band in bands]) for bands in (queries, keys))
        back = torch.searchsorted((ranked := order.sort(stable=True)).values, torch.arange(size))
        return cls(order, places.clamp(max=size - 1), ranked.indices[back], masks)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_plan: TreePlan | None = None,
    scaling: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if tree_plan is None:  # So that the model can still be called as any other.
        return AttentionInterface()["sdpa"](
            module, query, key, value, attention_mask, scaling=scaling, **others
        )
    heads, shared, width = query.shape[1], key.shape[1], query.shape[3]
    counts = [len(mask) * _BLOCK for mask in tree_plan.masks]
    sizes = [len(mask) * mask.shape[2] for mask in tree_plan.masks]
    queries = query[0].transpose(0, 1).index_select(0, tree_plan.queries).split(counts)
    keys, values = (
        _Gather.apply(each[0].transpose(0, 1), tree_plan.keys).split(sizes) for each in (key, value)
    )
    outputs = []
    for asked, offered, held, mask in zip(queries, keys, values, tree_plan.masks, strict=True):
        blocks, _, span = mask.shape
        # Heads that share keys are folded into the query axis, so the keys are not copied for each.
        asked = asked.view(blocks, _BLOCK, heads, width).transpose(1, 2).reshape(blocks, shared, -1, width)
        offered, held = (each.view(blocks, span, shared, width).transpose(1, 2) for each in (offered, held))
        scores = (asked @ offered.mT).view(blocks, heads, _BLOCK, span)
        weights = torch.add(mask[:, None], scores, alpha=scaling or width**-0.5).softmax(-1)
        output = (weights.view(blocks, shared, -1, span) @ held).view(blocks, heads, _BLOCK, width)
        outputs.append(output.transpose(1, 2).reshape(-1, heads, width))
    return torch.cat(outputs).index_select(0, tree_plan.back)[None], None


class _Gather(torch.autograd.Function):
    """A prompt's gradient is a sum over many blocks, which bf16 would round away."""

    @staticmethod
    def forward(context: Any, rows: Tensor, index: Tensor) -> Tensor:
        context.index, context.shape = index, rows.shape
        return rows.contiguous().index_select(0, index)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = torch.zeros(context.shape, dtype=torch.promote_types(gradient.dtype, torch.float32))
        return total.index_add_(0, context.index, gradient.to(total.dtype)).to(gradient.dtype), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
