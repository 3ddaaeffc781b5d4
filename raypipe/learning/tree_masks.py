"""A pack's attention mask: query q attends to key k exactly when k <= q < ends[k]."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128
_TABLE = 1 << 17


def dense_mask(ends: Tensor, dtype: torch.dtype) -> Tensor:
    keys = torch.arange(len(ends), device=ends.device)
    hidden = (keys > keys[:, None]) | (keys[:, None] >= ends)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)[None, None]


def block_mask(ends: Tensor) -> BlockMask:
    """For FlexAttention, of a whole number of blocks.

    It is worked out from each block's nearest and furthest end, since torch's own builder tries every pair.
    """
    nearest, furthest = ends.view(-1, BLOCK).aminmax(dim=1)
    keys = torch.arange(0, len(ends), BLOCK, device=ends.device)
    queries = keys[:, None]
    touched = (keys <= queries) & (queries < furthest)
    full = (keys < queries) & (queries + BLOCK <= nearest)
    # Of one size for all packs: torch cannot compile, for a CPU, a mask that reads a tensor of varying size.
    table = torch.nn.functional.pad(ends, (0, -len(ends) % _TABLE))

    def attends(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < table[key])

    return BlockMask.from_kv_blocks(*_listed(touched & ~full), *_listed(full), BLOCK, attends)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are set, and its columns with those first."""
    flags = blocks[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
