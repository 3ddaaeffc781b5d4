import random

import pytest
import torch

from raypipe.learning import flex_attention
from raypipe.learning.scorer import Scorer
from raypipe.learning.tree_masks import BLOCK, block_mask, dense_mask
from tests.bare.packs import bushy_pack
from tests.tiny import tiny_model


def whole_blocks(seed):
    pack = bushy_pack(random.Random(seed))
    return (
        torch.tensor(each[: len(each) // BLOCK * BLOCK]) for each in (pack.subtree_ends(), pack.positions)
    )


@pytest.mark.parametrize("window", [None, 1, 50, 300])
@pytest.mark.parametrize("seed", range(3))
def test_with_a_window_flex_attention_sees_the_pairs_that_the_dense_mask_allows(seed, window):
    ends, positions = whole_blocks(seed)
    mask, indices = block_mask(ends, positions, window), torch.arange(len(ends))
    whole = torch.zeros_like(mask.to_dense()[0, 0])
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        whole[row, mask.full_kv_indices[0, 0, row, :count]] = 1
    visited, whole = (each.kron(torch.ones(BLOCK, BLOCK)).bool() for each in (mask.to_dense()[0, 0], whole))
    seen = whole | (visited & mask.mask_mod(0, 0, indices[:, None], indices))
    assert torch.equal(seen, dense_mask(ends, positions, window, torch.float32)[0, 0] == 0)


@pytest.mark.parametrize("seed", range(10))
def test_blocks_are_skipped_or_taken_whole_exactly_where_the_dense_mask_allows(seed):
    ends, positions = whole_blocks(seed)
    count = len(ends) // BLOCK
    tiles = (
        (dense_mask(ends, positions, None, torch.float32)[0, 0] == 0)
        .view(count, BLOCK, count, BLOCK)
        .transpose(1, 2)
        .flatten(2)
    )
    mask = block_mask(ends, positions, None)
    assert torch.equal(mask.to_dense()[0, 0].bool(), tiles.any(-1))
    for row in range(count):
        whole = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]
        assert whole.tolist() == tiles[row].all(-1).nonzero().flatten().tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "qwen2", "num_attention_heads": 6},
        {
            "architecture": "gemma3_text",
            "sliding_window": 50,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ],
)
@torch.no_grad()
def test_flex_attention_gives_the_forward_pass_of_sdpa(settings):
    """Runs FlexAttention compiled, as on a GPU. Forward only, since on a CPU it has no backward pass."""
    for seed in range(3):
        pack = bushy_pack(random.Random(seed))
        flex, sdpa = (
            Scorer(tiny_model(head_dim=16, **settings), attention=kind) for kind in ("flex", "sdpa")
        )
        torch.testing.assert_close(flex(pack, 1.0), sdpa(pack, 1.0), atol=1e-4, rtol=0)
        assert [each.model.config._attn_implementation for each in (flex, sdpa)] == [
            flex_attention.NAME,
            "sdpa",
        ]


def test_recomputing_keeps_less_for_the_backward_pass():
    def kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            Scorer(tiny_model(), recompute=recompute)(bushy_pack(random.Random(0)), 1.0)
        return sum(sizes)

    assert kept(True) < kept(False) / 4


@pytest.mark.parametrize("seed", range(5))
def test_attention_by_blocks_gives_the_gradient_of_the_dense_mask(seed):
    pack, found = bushy_pack(random.Random(seed)), {}
    for kind in ("auto", "sdpa"):
        scorer = Scorer(tiny_model(), attention=kind)
        scorer(pack, 1.0)[0].mean().backward()
        found[scorer.model.config._attn_implementation] = [each.grad for each in scorer.model.parameters()]
    torch.testing.assert_close(found["raypipe_tree"], found["sdpa"], atol=1e-4, rtol=1e-3)
