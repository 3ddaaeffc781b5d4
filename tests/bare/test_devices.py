"""Tests for a GPU. Most also run on the CPU, so that the tests themselves are checked without one."""

import asyncio
import random
from types import SimpleNamespace

import pytest
import torch

from raypipe.engines.torch_engine import TorchEngine
from raypipe.learning.loss import Tokens, token_losses
from raypipe.learning.scorer import Scorer
from raypipe.protocols.engine import Probe, Request
from tests.bare.packs import bushy_pack
from tests.tiny import plain_logprobs, plain_scores, tiny_model

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
LOSS = SimpleNamespace(
    kind="ppo",
    importance_level="token",
    clip_low=0.2,
    clip_high=0.2,
    dual_clip=3.0,
    importance_cap=2.0,
    importance_band=None,
    kl=0,
    entropy=0,
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_the_torch_engine_matches_a_plain_forward_pass_after_a_fork_and_a_swap(device):
    config, tokenizer = (
        SimpleNamespace(cache_tokens=512, batch_tokens=16, gpu_memory=None),
        SimpleNamespace(eos_ids=()),
    )
    engine, prompt = TorchEngine(tiny_model().to(device), tokenizer, config), list(range(10, 40))

    async def buckets(model):
        yield {name: parameter.detach() for name, parameter in model.named_parameters()}

    async def scenario():
        for version in (1, 2):
            model = tiny_model(seed=version)
            await engine.update_weights(
                version, buckets(model), Probe(prompt, plain_scores(model, [10], prompt[1:]))
            )
            requests = [Request(prompt[:length], 8, 0.8, seed=length) for length in (1, 7, 30)]
            for request, completion in zip(
                requests, await asyncio.gather(*map(engine.generate, requests)), strict=True
            ):
                assert completion.logprobs == pytest.approx(
                    plain_scores(model, request.prompt_ids, completion.ids, 0.8), abs=1e-3
                )

    asyncio.run(scenario())


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_A_GPU)])
def test_the_torch_engines_cache_fills_most_of_its_share_of_a_gpu(device):
    free, total = torch.cuda.mem_get_info()
    share = 1 - 0.9 * free / total  # what is in use, and a tenth of the rest
    config = SimpleNamespace(cache_tokens=512, batch_tokens=16, gpu_memory=share)
    engine = TorchEngine(tiny_model().to(device), SimpleNamespace(eos_ids=()), config)
    assert engine.cache_tokens > 512
    assert 0.89 * free < torch.cuda.mem_get_info()[0] < 0.95 * free


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("device", "attention"),
    [("cpu", "sdpa"), *(pytest.param("cuda", kind, marks=ON_A_GPU) for kind in ("sdpa", "flex"))],
)
def test_the_packed_gradient_is_the_plain_one(device, attention, recompute):
    packed, plain = (tiny_model("qwen2", head_dim=16, num_attention_heads=6) for _ in range(2))
    scorer = Scorer(packed.to(device), device, attention, recompute)
    for seed in range(3):  # Three lengths, so that a compiled kernel meets a new shape.
        pack = bushy_pack(random.Random(seed))
        logprobs, entropies = scorer(pack, 1.0)
        advantages = logprobs.new_tensor([path.advantage for path in pack.paths for _ in path.written])
        old = logprobs.detach()
        token_losses(Tokens(logprobs, entropies, old, old, None, advantages), LOSS)[0].sum().backward()
        for path in pack.paths:
            rows = plain_logprobs(plain, path.tokens)[[index - 1 for index in path.written]]
            (-path.advantage * rows[range(len(rows)), path.tokens[-len(rows) :]].sum()).backward()
    ours, theirs = (
        torch.cat([p.grad.flatten().cpu() for p in model.parameters()]) for model in (packed, plain)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_A_GPU)])
def test_memory_grows_with_a_packs_length_and_not_with_its_square(device):
    scorer = Scorer(tiny_model(head_dim=16).to(device, torch.bfloat16), device)

    def bytes_per_token(paths):
        pack = bushy_pack(random.Random(0), paths)
        for _ in range(2):  # The first compiles.
            torch.cuda.reset_peak_memory_stats()
            scorer(pack, 1.0)[0].sum().backward()
        return torch.cuda.max_memory_allocated() / len(pack.tokens)

    assert bytes_per_token(400) < 1.5 * bytes_per_token(100)
