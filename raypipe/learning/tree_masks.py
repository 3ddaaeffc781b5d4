"""Attention masks for a pack: query q attends to key k exactly when k <= q < ends[k].

With a sliding window, the key must also be fewer than `window` positions before the query.
"""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
_TABLE_SIZE = 1 << 17
_Index = Annotated[Tensor, ""]


def dense_mask(
    ends: Annotated[Tensor, "tokens"],
    positions: Annotated[Tensor, "tokens"],
    window: int | None,
    dtype: torch.dtype,
) -> Annotated[Tensor, "1 1 tokens tokens"]:
    """Return the additive mask for SDPA or eager attention."""
    keys = torch.arange(len(ends), device=ends.device)
    masked = (keys > keys[:, None]) | (keys[:, None] >= ends)
    if window:
        masked |= positions[:, None] - window >= positions
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, torch.finfo(dtype).min)[None, None]


def block_mask(
    ends: Annotated[Tensor, "tokens"], positions: Annotated[Tensor, "tokens"], window: int | None
) -> BlockMask:
    """Return the mask for FlexAttention. The number of tokens must be a multiple of `BLOCK`.

    The mask is built from each block's min and max end, because torch's own builder tests every pair.
    """
    min_end, max_end = ends.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(0, len(ends), BLOCK, device=ends.device)
    queries = keys[:, None]
    nonempty = (keys <= queries) & (queries < max_end)
    full = (keys < queries) & (queries + BLOCK <= min_end)
    if window:
        lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
        nonempty &= lowest[:, None] - highest < window
        full &= highest[:, None] - lowest < window
    # Padded to a fixed size: on a CPU, torch cannot compile a mask that reads a tensor of varying size.
    end_of, position_of, expiry_of = (
        torch.nn.functional.pad(each, (0, -len(ends) % _TABLE_SIZE))
        for each in (ends, positions, positions + (window or len(ends)))
    )

    # Layers with and without a window share this function, since each would need its own graphs.
    def is_visible(batch: _Index, head: _Index, query: _Index, key: _Index) -> Annotated[Tensor, ""]:
        return (key <= query) & (query < end_of[key]) & (position_of[query] < expiry_of[key])

    blocks = (*_counts_and_indices(nonempty & ~full), *_counts_and_indices(full))
    return BlockMask.from_kv_blocks(*blocks, BLOCK, is_visible)


def _counts_and_indices(
    blocks: Annotated[Tensor, "q_blocks kv_blocks"],
) -> tuple[Annotated[Tensor, "1 1 q_blocks"], Annotated[Tensor, "1 1 q_blocks kv_blocks"]]:
    """Return each row's number of set blocks, and its column indices with the set ones first."""
    flags = blocks[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
