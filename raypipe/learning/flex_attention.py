"""Attention over a pack with FlexAttention, which skips the blocks that a tree's mask hides.

transformers' own wrapper repeats the keys and values unless the number of heads is a power of two.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

from raypipe.learning.tree_masks import BLOCK

NAME = "raypipe_flex_attention"  # transformers checks that a model supports a name with this ending.
# Dynamo allows 8 by default. Each shape of head needs up to 4, and LoRA or Inductor may add some.
MAX_GRAPHS = 32


def padding_for(tokens: int) -> int:
    """Return the padding that fills whole blocks, and at least two: Dynamo compiles a size of 1 apart."""
    return max(-tokens % BLOCK, 2 * BLOCK - tokens)


@cache
def _compiled() -> Callable[..., Any]:
    # With `fullgraph`, Dynamo raises where it would fall back to code that holds every score in memory.
    return torch.compile(flex_attention, fullgraph=True)


def _attention(
    module: Any,
    query: Annotated[Tensor, "1 heads tokens head_dim"],
    key: Annotated[Tensor, "1 kv_heads tokens head_dim"],
    value: Annotated[Tensor, "1 kv_heads tokens value_dim"],
    attention_mask: BlockMask | Tensor | None,
    **options: Any,
) -> tuple[Annotated[Tensor, "1 tokens heads value_dim"], None]:
    """Compute FlexAttention with grouped heads, with the signature of transformers' `AttentionInterface`."""
    if not isinstance(attention_mask, BlockMask) or options.get("position_bias") is not None:
        return AttentionInterface()["flex_attention"](module, query, key, value, attention_mask, **options)
    cap, sinks = options.get("softcap") or 0.0, options.get("s_aux")

    def capped(score: Annotated[Tensor, ""], *indices: Annotated[Tensor, ""]) -> Annotated[Tensor, ""]:
        return cap * torch.tanh(score / cap)

    with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
        output, statistics = _compiled()(
            query,
            key,
            value,
            score_mod=capped if cap else None,
            block_mask=attention_mask,
            scale=options.get("scaling"),
            enable_gqa=True,
            return_aux=AuxRequest(lse=sinks is not None),
        )
    if sinks is not None:  # The keys keep exp(lse) / (exp(lse) + exp(sink)) of the softmax.
        output = output * (statistics.lse - sinks[:, None]).sigmoid().to(output.dtype)[..., None]
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, AttentionMaskInterface()["flex_attention"])
