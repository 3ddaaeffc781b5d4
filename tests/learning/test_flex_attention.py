"""FlexAttention under Dynamo, with a back end that runs each graph as it is and so needs no compiler."""

import random
from functools import partial

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from raypipe.learning import flex_attention
from raypipe.learning.packing import Path, pack_paths
from raypipe.learning.scorer import Scorer
from raypipe.learning.shortcuts import Shortcuts
from tests.bare.packs import bushy_pack
from tests.tiny import tiny_model

WINDOWS = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "qwen2": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 1},  # It has sinks.
}
(SMALL_PACK,) = pack_paths([Path([5, 6, last, 9], [2, 3], [], 1.0) for last in (7, 8)], budget=100)


@pytest.fixture
def graphs(monkeypatch):
    """Return a list that grows by the shapes of the inputs of each graph that Dynamo makes."""
    found = []

    def backend(graph, inputs):
        found.append([each.shape for each in inputs if torch.is_tensor(each) and each.is_floating_point()])
        return graph.forward

    # torch refuses gradients on a CPU, for which only its compiled kernel has no backward pass.
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(flex_attention, "_compiled", flex_attention._compiled.__wrapped__)
    torch.compiler.reset()
    yield found
    torch.compiler.reset()


def scorer_of(architecture, shortcuts):
    model = tiny_model(
        architecture, hidden_size=48, head_dim=16, num_attention_heads=6, **MODELS[architecture]
    )
    return Scorer(model, shortcuts=Shortcuts.TREES | Shortcuts.FUSED_HEAD | shortcuts)


@pytest.mark.parametrize(
    "architecture", ["gpt_oss", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen2", "gemma2"))]
)
def test_with_grouped_heads_it_gives_the_scores_and_gradient_of_eager_attention(graphs, architecture):
    pack, found = bushy_pack(random.Random(0), paths=3), []
    for shortcuts in (Shortcuts.FLEX, Shortcuts.NONE):
        scorer = scorer_of(architecture, shortcuts)
        logprobs, _ = scorer(pack, 1.0)
        found.append([logprobs, *torch.autograd.grad(logprobs.mean(), list(scorer.parameters()))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    assert [[shape[1] for shape in shapes] for shapes in graphs] == [[6, 2, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_packs_of_any_size_with_and_without_gradients_need_few_graphs(graphs, architecture):
    scorer = scorer_of(architecture, Shortcuts.FLEX)
    for pack in (SMALL_PACK, *(bushy_pack(random.Random(paths), paths) for paths in (2, 5, 9)), SMALL_PACK):
        for is_training in (False, True):
            with torch.set_grad_enabled(is_training):
                scorer(pack, 1.0)
    assert 0 < len(graphs) <= 4


@pytest.mark.slow
def test_past_its_limit_of_graphs_it_raises_and_does_not_run_unfused(graphs, monkeypatch):
    monkeypatch.setattr(flex_attention, "MAX_GRAPHS", 1)
    scorer = scorer_of("qwen2", Shortcuts.FLEX)
    scorer(SMALL_PACK, 1.0)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit), torch.no_grad():
        scorer(SMALL_PACK, 1.0)


def test_padding_fills_at_least_two_whole_blocks():
    padded = [size + flex_attention.padding_for(size) for size in (1, 128, 256, 257, 1000)]
    assert padded == [256, 256, 256, 384, 1024]
