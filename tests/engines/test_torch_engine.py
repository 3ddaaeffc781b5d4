import asyncio
import itertools
import random
from collections import Counter

import pytest
import torch
from scipy import stats

from raypipe.agent import together
from raypipe.config.recipe import GeneratorConfig
from raypipe.engines.base import Request
from raypipe.engines.sampling import sample
from raypipe.engines.torch_engine import TorchEngine
from raypipe.errors import RunError
from tests.tiny import EOS, SECOND_EOS, VOCABULARY, plain_logprobs, plain_scores, tiny_model

PROMPT = list(range(10, 40))


def engine_of(codec, model=None, **settings):
    return TorchEngine(model or tiny_model(), codec, GeneratorConfig(**{"cache_tokens": 4096} | settings))


def request(prompt=PROMPT, tokens=8, temperature=1.0, seed=0, stop=()):
    return Request(prompt, tokens, temperature, seed, stop)


def run_all(engine, requests):
    return asyncio.run(together(engine.generate(each) for each in requests))


async def buckets_of(model):
    for name, parameter in model.named_parameters():
        yield {name: parameter.detach()}


def assert_matches(model, asked, completion):
    expected = plain_scores(model, asked.prompt_ids, completion.ids, asked.temperature or 1)
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)


def reciting(ids):
    """A model whose next token, after each of `ids`, is surely the one that follows it there."""
    model = tiny_model(tie_word_embeddings=False)
    with torch.no_grad():
        for parameter in (
            *model.model.layers.parameters(),
            model.lm_head.weight,
            model.model.embed_tokens.weight,
        ):
            parameter.zero_()
        for axis, (token, following) in enumerate(itertools.pairwise(ids)):
            model.model.embed_tokens.weight[token, axis] = 1
            model.lm_head.weight[following, axis] = 5
    return model


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {"head_dim": 16}), ("mistral", {"sliding_window": 7})],
)
def test_logprobs_match_a_plain_forward_pass_also_after_a_fork(codec, architecture, settings):
    rng = random.Random(0)
    engine = engine_of(codec, tiny_model(architecture, **settings), batch_tokens=37)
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


def test_greedy_decoding_is_that_of_generate(codec):
    (completion,) = run_all(engine_of(codec), [request(tokens=20, temperature=0)])
    expected = tiny_model().generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)
    assert completion.ids == expected[0, len(PROMPT) :].tolist()


def test_no_token_is_computed_twice_across_siblings_turns_and_branches(codec):
    model, fed = tiny_model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    engine = engine_of(codec, model, batch_tokens=16)
    siblings = [request(seed=seed) for seed in range(6)]
    first = run_all(engine, siblings)
    later = [
        request([*PROMPT, *each.ids, 5, 6, 7], seed=seed) for each in first for seed in (0, 1)
    ] + siblings
    pairs = zip(siblings + later, first + run_all(engine, later), strict=True)
    inputs = [asked.prompt_ids + completion.ids[:-1] for asked, completion in pairs]
    prefixes = {tuple(tokens[:end]) for tokens in inputs for end in range(1, len(tokens) + 1)}
    assert sum(fed) == len(prefixes)


def test_a_late_short_request_joins_the_batch_and_leaves_first(codec):
    async def scenario():
        engine = engine_of(codec, reciting([5, 5]))
        long = asyncio.create_task(engine.generate(request([5], tokens=300)))
        while engine.computed_tokens < 5:
            await asyncio.sleep(0)
        await engine.generate(request([6, 5], tokens=3))
        assert not long.done()
        assert len((await long).ids) == 300

    asyncio.run(scenario())


def test_a_small_cache_evicts_and_queues_but_stays_right(codec):
    rng = random.Random(1)
    requests = [
        request(PROMPT[: rng.randint(1, 9)] + rng.choices([3, 4, 5], k=20), seed=n) for n in range(30)
    ]
    plain = tiny_model()
    for asked, completion in zip(requests, run_all(engine_of(codec, cache_tokens=80), requests), strict=True):
        assert_matches(plain, asked, completion)


def test_a_request_larger_than_the_cache_is_refused(codec):
    with pytest.raises(ValueError, match="cache_tokens"):
        run_all(engine_of(codec, cache_tokens=32), [request()])


@pytest.mark.parametrize("tied", [True, False])
def test_weights_swap_under_load_and_no_cached_prefix_outlives_them(codec, tied):
    """Pitfalls 8 and 9."""
    old, new = (tiny_model(seed=seed, tie_word_embeddings=tied) for seed in (0, 1))

    async def scenario():
        engine = engine_of(codec, tiny_model(tie_word_embeddings=tied))
        flying = asyncio.ensure_future(
            together(engine.generate(request(tokens=60, seed=n)) for n in range(4))
        )
        while engine.computed_tokens < len(PROMPT) + 20:
            await asyncio.sleep(0)
        await engine.update_weights(7, buckets_of(new))
        return await flying, await engine.generate(request())

    flown, afterwards = asyncio.run(scenario())
    assert any(set(completion.versions) == {0, 7} for completion in flown)
    for completion in flown:
        scores = {0: plain_scores(old, PROMPT, completion.ids), 7: plain_scores(new, PROMPT, completion.ids)}
        expected = [scores[version][place] for place, version in enumerate(completion.versions)]
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)
    (fresh,) = run_all(engine_of(codec, new), [request()])
    assert (afterwards.ids, set(afterwards.versions)) == (fresh.ids, {7})
    assert afterwards.logprobs == pytest.approx(fresh.logprobs, abs=1e-5)


def test_nothing_is_sampled_from_half_loaded_weights(codec):
    async def partial():
        yield {"model.norm.weight": torch.zeros(32)}

    async def scenario():
        engine = engine_of(codec)
        with pytest.raises(RunError, match="lack"):
            await engine.update_weights(1, partial())
        with pytest.raises(RunError, match="only a part"):
            await engine.generate(request())
        await engine.update_weights(2, buckets_of(tiny_model()))
        assert_matches(tiny_model(), request(), await engine.generate(request()))

    asyncio.run(scenario())


def test_a_cancelled_request_gives_its_room_back(codec):
    async def scenario():
        engine = engine_of(codec, reciting([5, 5]), cache_tokens=1000)
        doomed = asyncio.create_task(engine.generate(request([5], tokens=990)))
        while engine.computed_tokens < 3:
            await asyncio.sleep(0)
        doomed.cancel()
        await engine.generate(request([6, 5], tokens=20))
        assert engine.computed_tokens < 100

    asyncio.run(scenario())


def test_siblings_on_two_engines_are_distinct_and_reproducible(codec):
    """Pitfall 14."""
    siblings = [request(seed=seed) for seed in range(8)]
    split = run_all(engine_of(codec), siblings[:3]) + run_all(engine_of(codec), siblings[3:])
    reordered = run_all(engine_of(codec, batch_tokens=5), siblings[::-1])[::-1]
    assert len({tuple(completion.ids) for completion in split}) == 8
    assert [completion.ids for completion in split] == [completion.ids for completion in reordered]


def test_a_token_that_runs_past_the_stop_is_kept_whole(codec):
    """Pitfall 10."""
    ids = [*codec.encode("</search"), *codec.encode(">\n")]
    assert codec.decode(ids[-1:]) == ">\n"
    (completion,) = run_all(engine_of(codec, reciting([9, *ids, 10])), [request([9], stop=("</search>",))])
    assert (completion.ids, completion.finish_reason) == (ids, "stop")
    assert len(completion.logprobs) == len(completion.versions) == len(ids)


def test_a_stop_in_the_prompt_stops_nothing(codec):
    prompt = [*codec.encode("</search>"), 5]
    (completion,) = run_all(engine_of(codec, reciting([5, 5])), [request(prompt, stop=("</search>",))])
    assert (len(completion.ids), completion.finish_reason) == (8, "length")


@pytest.mark.parametrize("end", [EOS, SECOND_EOS])
def test_either_end_token_ends_the_turn_and_is_returned(codec, end):
    """Pitfall 2."""
    (completion,) = run_all(engine_of(codec, reciting([9, 10, end, 11])), [request([9])])
    assert (completion.ids, completion.finish_reason) == ([10, end], "eos")


def test_tokens_are_drawn_from_the_whole_tempered_distribution(codec):
    """Pitfall 7: nothing is truncated, so the unlikely tail gets its share."""
    draws = run_all(
        engine_of(codec), [request([4, 5], tokens=1, temperature=0.6, seed=n) for n in range(4000)]
    )
    probabilities = plain_logprobs(tiny_model(), [4, 5], 0.6)[-1].detach().double().exp()
    counts = Counter(draw.ids[0] for draw in draws)
    bins = probabilities.argsort(descending=True).tensor_split([1, 3, 10, 30, 100, 250])
    observed = [sum(counts[int(token)] for token in members) for members in bins]
    expected = [4000 * float(probabilities[members].sum() / probabilities.sum()) for members in bins]
    assert stats.chisquare(observed, expected).pvalue > 0.01


def test_damaged_weights_are_reported_and_not_sampled():
    with pytest.raises(RunError, match="not finite"):
        sample(torch.full((1, VOCABULARY), torch.nan), [1.0], [0.5])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_logprobs(codec):
    requests = [request(PROMPT[:length], seed=length) for length in (1, 7, 30)]
    for asked, completion in zip(
        requests, run_all(engine_of(codec, tiny_model().cuda()), requests), strict=True
    ):
        assert completion.logprobs == pytest.approx(
            plain_scores(tiny_model(), asked.prompt_ids, completion.ids), abs=1e-2
        )
