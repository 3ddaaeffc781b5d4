"""Behavior specific to the torch engine. test_contract.py has the rest."""

import asyncio
import random

import pytest
import torch

from raypipe.config.roles import GeneratorConfig
from raypipe.engines import backend_choice, slot_model
from raypipe.engines.backend_choice import start_backend
from raypipe.engines.sampling import restrict, sample
from raypipe.engines.slot_model import SlotModel
from raypipe.engines.torch_engine import TorchEngine
from raypipe.learning.packing import Path, pack_paths
from raypipe.learning.scorer import Scorer
from raypipe.util.concurrency import together
from raypipe.util.errors import RunError
from tests.engines.requests import PROMPT, reciting, request
from tests.tiny import VOCABULARY, plain_scores, tiny_model


def engine_of(tokenizer, model=None, **settings):
    return TorchEngine(model or tiny_model(), tokenizer, GeneratorConfig(**{"cache_tokens": 4096} | settings))


def run_all(engine, requests):
    return asyncio.run(together(engine.generate(each) for each in requests))


def assert_matches(model, asked, completion):
    expected = plain_scores(model, asked.prompt_ids, completion.ids, asked.temperature or 1)
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 16}), ("mistral", {"sliding_window": 7})],
)
def test_logprobs_match_a_plain_forward_pass_also_after_a_fork(tokenizer, architecture, settings):
    rng = random.Random(0)
    engine = engine_of(tokenizer, tiny_model(architecture, **settings), batch_tokens=37)
    plain = tiny_model(architecture, **settings)
    parents = [request(rng.choices(range(3, 500), k=length), seed=length) for length in (1, 2, 5, 17, 18, 90)]
    completions = run_all(engine, parents)
    branches = [
        request(parent.prompt_ids + completion.ids[:cut] + observation, seed=cut)
        for parent, completion in zip(parents, completions, strict=True)
        for cut, observation in ((0, []), (3, [7, 8, 9]), (8, [11]))
    ]
    for asked, completion in zip(parents + branches, completions + run_all(engine, branches), strict=True):
        assert_matches(plain, asked, completion)


def test_no_token_is_computed_twice_across_siblings_turns_and_branches(tokenizer):
    model = tiny_model()
    engine, fed = engine_of(tokenizer, model, batch_tokens=16), passes_of(model)
    siblings = [request(seed=seed) for seed in range(6)]
    first = run_all(engine, siblings)
    later = [
        request([*PROMPT, *each.ids, 5, 6, 7], seed=seed) for each in first for seed in (0, 1)
    ] + siblings
    pairs = zip(siblings + later, first + run_all(engine, later), strict=True)
    inputs = [asked.prompt_ids + completion.ids[:-1] for asked, completion in pairs]
    prefixes = {tuple(tokens[:end]) for tokens in inputs for end in range(1, len(tokens) + 1)}
    assert sum(fed) == engine.computed_tokens == len(prefixes)


def test_a_small_cache_evicts_and_queues_but_stays_right(tokenizer):
    rng = random.Random(1)
    requests = [
        request(PROMPT[: rng.randint(1, 9)] + rng.choices([3, 4, 5], k=20), seed=n) for n in range(30)
    ]
    plain = tiny_model()
    for asked, completion in zip(
        requests, run_all(engine_of(tokenizer, cache_tokens=80), requests), strict=True
    ):
        assert_matches(plain, asked, completion)


def passes_of(model):
    """Return a list that grows by the number of tokens of each of the model's forward passes."""
    fed = []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    return fed


def test_siblings_decode_together_in_a_cache_that_holds_their_prompt_only_once(tokenizer):
    model = reciting([PROMPT[-1], 5, 5])
    engine, fed = engine_of(tokenizer, model, cache_tokens=len(PROMPT) + 6 * 8), passes_of(model)
    run_all(engine, [request(tokens=8, seed=seed) for seed in range(6)])
    assert len(fed) == 8


def test_attention_in_several_calls_gives_the_plain_logprobs(tokenizer, monkeypatch):
    monkeypatch.setattr(slot_model, "_MAX_GATHERED", 25)
    requests, plain = [request(PROMPT[:length], seed=length) for length in (2, 30, 3, 9, 1, 20)], tiny_model()
    for asked, completion in zip(requests, run_all(engine_of(tokenizer), requests), strict=True):
        assert_matches(plain, asked, completion)


@pytest.mark.parametrize(
    ("free", "share", "spare"), [(900, 0.75, 650), (300, 0.75, 50), (200, 0.75, 0), (900, 1.0, 900)]
)
def test_what_a_gpu_already_holds_counts_towards_the_engines_share(monkeypatch, free, share, spare):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 1000))
    assert backend_choice.spare_bytes(torch.device("cuda"), share) == spare
    assert backend_choice.spare_bytes(torch.device("cpu"), share) == 0


@pytest.mark.parametrize(
    ("spare", "gpu_memory", "slots"), [(48_000, 0.9, 100), (480, 0.9, 32), (48_000, None, 32)]
)
def test_the_cache_grows_into_spare_memory_if_gpu_memory_is_set(
    tokenizer, monkeypatch, spare, gpu_memory, slots
):
    """A slot is 384 bytes: 2 layers of 2 keys and 2 values of 8 floats, and a hidden state of 32."""
    monkeypatch.setattr(backend_choice, "spare_bytes", lambda device, share: spare)
    engine = engine_of(tokenizer, cache_tokens=32, gpu_memory=gpu_memory)
    assert engine.cache_tokens == slots
    filling = request([7] * (slots - 8))
    assert_matches(tiny_model(), filling, *run_all(engine, [filling]))


def test_each_row_is_restricted_to_its_own_tokens():
    logits, inf = torch.arange(9.0).view(3, 3), torch.inf
    assert restrict(logits, [(2, 0), (), (1,)]).tolist() == [[0, -inf, 2], [3, 4, 5], [-inf, 7, -inf]]


def test_a_request_larger_than_the_cache_is_refused(tokenizer):
    with pytest.raises(ValueError, match="cache_tokens"):
        run_all(engine_of(tokenizer, cache_tokens=32), [request()])


def test_a_cancelled_request_gives_its_room_back(tokenizer):
    async def scenario():
        engine = engine_of(tokenizer, reciting([5, 5]), cache_tokens=1000)
        cancelled = asyncio.create_task(engine.generate(request([5], tokens=990)))
        while engine.computed_tokens < 3:
            await asyncio.sleep(0)
        cancelled.cancel()
        await engine.generate(request([6, 5], tokens=20))
        assert engine.computed_tokens < 100

    asyncio.run(scenario())


def test_siblings_on_two_engines_are_distinct_and_reproducible(tokenizer):
    """Rules out duplicate samples from seeds that collide across engines."""
    siblings = [request(seed=seed) for seed in range(8)]
    split = run_all(engine_of(tokenizer), siblings[:3]) + run_all(engine_of(tokenizer), siblings[3:])
    reordered = run_all(engine_of(tokenizer, batch_tokens=5), siblings[::-1])[::-1]
    assert len({tuple(completion.ids) for completion in split}) == 8
    assert [completion.ids for completion in split] == [completion.ids for completion in reordered]


def test_damaged_weights_are_reported_and_not_sampled():
    with pytest.raises(RunError, match="not finite"):
        sample(torch.full((1, VOCABULARY), torch.nan), [1.0], [0.5])


def test_a_draw_is_the_inverse_of_the_distribution_at_its_number():
    logits = 3 * torch.randn(400, 1000, generator=torch.Generator().manual_seed(0))
    logits[:, :300] = logits[:, 990:] = -torch.inf
    uniforms = torch.linspace(0, 1 - 1e-12, 400, dtype=torch.float64)
    below = (logits.double() / 0.8).softmax(-1).cumsum(-1) <= uniforms[:, None]
    assert sample(logits, [0.8] * 400, uniforms.tolist())[0] == below.sum(-1).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_reaches_every_packed_weight_and_the_tied_output_layer(tokenizer, dtype):
    engine, new = engine_of(tokenizer, tiny_model(seed=1).to(dtype)), tiny_model(seed=2).to(dtype)

    async def buckets():
        for name, value in new.named_parameters():
            yield {name: value.detach()}

    async def updated():
        await engine.update_weights(0, buckets())
        return await engine.generate(request())

    assert [asyncio.run(updated())] == run_all(engine_of(tokenizer, new), [request()])


@torch.no_grad()
def test_in_bf16_a_large_bias_on_the_keys_does_not_round_the_attention_away():
    """Mimics Qwen2.5: the bias is on the slowest rotary frequency, so it shifts all scores about equally."""
    model, ids = tiny_model("qwen2", rope_parameters={"rope_theta": 1e12}).bfloat16(), PROMPT * 3
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight[7::8] = 0  # Otherwise the key's rounding differs by kernel.
        layer.self_attn.k_proj.bias[7::8] = 256
        layer.self_attn.q_proj.bias[7::8] = 16
    expected = torch.tensor(plain_scores(model, ids[:1], ids[1:]))
    (pack,) = pack_paths([Path(ids, list(range(1, len(ids))), [], 1.0)], len(ids))
    scorer = Scorer(model)
    assert not scorer.confirm(lambda pack: scorer(pack, 1.0)[0])
    assert (scorer(pack, 1.0)[0] - expected).abs().mean() < 0.05
    assert isinstance(backend := start_backend(model, 1024), SlotModel)
    assert (torch.tensor(backend.score(ids)) - expected).abs().mean() < 0.05
