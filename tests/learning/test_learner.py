import asyncio
import math
import random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from raypipe.config.method import LossConfig, WarmStartConfig
from raypipe.config.roles import GeneratorConfig, LearnerConfig
from raypipe.engines.torch_engine import TorchEngine
from raypipe.learning import scorer
from raypipe.learning.learner import Learner, _warm_start_batches
from raypipe.learning.packing import Path, pack_paths, paths_of
from raypipe.protocols.engine import Request
from raypipe.tree import Group, Node, Tree, tokens_of
from raypipe.util.concurrency import together
from tests.learning.plain import assert_same, first_gradient, plain_gradient, random_group, state_of
from tests.tiny import VOCABULARY, plain_scores, tiny_model

pytestmark = pytest.mark.usefixtures("one_rank")
PLAIN_LOSS = LossConfig()


def learner_of(model, loss=PLAIN_LOSS, temperature=1.0, reference=None, **settings):
    return Learner(model, LearnerConfig(**{"grad_clip": 1e9} | settings), loss, temperature, reference)


def groups_of(seed, count=3, sampler=None, temperature=1.0):
    rng = random.Random(seed)
    return [random_group(rng, number, sampler or tiny_model(), temperature) for number in range(count)]


def test_the_packed_gradient_is_the_path_by_path_gradient(monkeypatch):
    """Rules out a gradient that depends on micro-batching, or that weights shared tokens wrongly.

    The second update of a step starts from changed weights, so clipping applies.
    """
    monkeypatch.setattr(scorer, "_LOGITS_PER_CHUNK", 7 * VOCABULARY)
    seen = set()

    @settings(max_examples=30)
    @given(
        seed=st.integers(0, 10**6),
        architecture=st.sampled_from(["llama", "qwen2", "qwen3"]),
        average=st.sampled_from(["token", "path"]),
        regularised=st.booleans(),
        band=st.sampled_from([None, (0.5, 3.0)]),
        budget=st.sampled_from([1, 15, 40, 10_000]),
        temperature=st.sampled_from([1.0, 0.6]),
    )
    def check(seed, architecture, average, regularised, band, budget, temperature):
        kl, entropy = (0.3, 0.1) if regularised else (0, 0)
        loss = LossConfig(average=average, kl=kl, entropy=entropy, clip_high=0.28, importance_band=band)
        old, reference = tiny_model(architecture), tiny_model(architecture, seed=1)
        groups = groups_of(seed, 4, old, temperature)
        groups[0].kept_paths()[0][-1].advantage = 1.0
        groups[1].kept_paths()[0][-1].advantage = -1.0
        settings = {"micro_batch_tokens": budget, "updates_per_step": 2}
        learner = learner_of(
            tiny_model(architecture), loss, temperature, reference if kl else None, **settings
        )
        states, step = [], learner.optimizer.step

        def spy(lr):
            norm = step(lr)
            states.append((state_of(learner, "weights"), first_gradient(learner)))
            return norm

        learner.optimizer.step = spy
        learner.step(groups, lr=0.03)
        (moved_weights, first), (_, both) = states
        reference = tiny_model(architecture, seed=1)
        assert_same(first, plain_gradient(old, old, reference, groups[0::2], loss, temperature))
        moved = tiny_model(architecture)
        moved.load_state_dict(moved_weights, strict=False)
        second = {name: both[name] - 0.9 * first[name] for name in both}
        assert_same(second, plain_gradient(moved, old, reference, groups[1::2], loss, temperature, seen))
        for tree in groups[1].trees:
            signs = [(path[1], path[-1].advantage > 0) for path in tree.kept_paths() if path[-1].advantage]
            if any(a is b and up != down for a, up in signs for b, down in signs):
                seen.add("mixed signs")
        seen.update([average, budget, "with KL" if regularised else "without KL"])

    check()
    assert seen == {
        "high",
        "low",
        "dual",
        "mixed signs",
        "token",
        "path",
        1,
        15,
        40,
        10_000,
        "with KL",
        "without KL",
    }


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(["token", "path"]), st.sampled_from([1, 25, 10_000]))
def test_each_action_is_trained_in_the_context_that_it_was_sampled_in(seed, average, budget):
    rng, plain, loss = random.Random(seed), tiny_model(), LossConfig(average=average, entropy=0.1)
    groups = [random_group(rng, number, plain, rewrites=True) for number in range(3)]
    assume(any(len(paths_of(path, 0)) > 1 for group in groups for path in group.kept_paths()))
    learner = learner_of(tiny_model(), loss, micro_batch_tokens=budget)
    learner.step(groups, lr=1e-3)
    assert_same(first_gradient(learner), plain_gradient(plain, plain, plain, groups, loss))


def test_bf16_sums_micro_batches_in_fp32_and_keeps_small_updates():
    plain, groups = tiny_model().bfloat16().float(), groups_of(4)
    model = tiny_model()
    frequencies = model.model.rotary_emb.inv_freq.clone()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    learner = learner_of(model, micro_batch_tokens=20, weight_decay=0)
    learner.step(groups, lr=1e-6)
    assert_same(
        first_gradient(learner), plain_gradient(plain, plain, plain, groups, PLAIN_LOSS), tolerance=0.1
    )
    moved = state_of(learner, "weights")["model.norm.weight"] - plain.model.norm.weight
    assert moved.abs().max().item() == pytest.approx(1e-6, rel=0.1)  # Far below what bf16 can hold beside 1.
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


def test_the_ratio_to_the_sampler_is_one_at_any_temperature(tokenizer):
    """Rules out the temperature being applied by only one of the sampler and the learner."""
    engine, prompt = TorchEngine(tiny_model(), tokenizer, GeneratorConfig(cache_tokens=999)), [5, 6, 7]
    completions = asyncio.run(together(engine.generate(Request(prompt, 20, 0.6, seed)) for seed in range(8)))
    leaves = [
        Node(0, each.ids, each.logprobs, each.versions, kept=True, advantage=1.0) for each in completions
    ]
    group = Group(0, "d", "p", 0, [Tree([Node(observation_ids=prompt), *leaves])])
    metrics = learner_of(tiny_model(), temperature=0.6).step([group], lr=1e-3)
    assert metrics["importance"] == pytest.approx(1, abs=1e-4)
    assert metrics["sampler_gap"] < 1e-4


def test_with_no_advantage_nothing_moves_but_the_gap_is_still_measured():
    groups = groups_of(0)
    for node in (node for group in groups for node in group.nodes() if node.kept):
        node.advantage = 0.0
    learner = learner_of(tiny_model())
    metrics = learner.step(groups, lr=0.1)
    assert metrics["updates"] == 0
    assert metrics["sampler_gap"] > 0
    assert_same(dict(learner.weights()), dict(tiny_model().named_parameters()), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_gradient_that_is_not_finite_is_skipped_and_leaves_no_trace(dtype, zero):
    bad = groups_of(0)
    bad[0].kept_paths()[0][-1].advantage = math.nan
    learner, untouched = (learner_of(tiny_model().to(dtype), zero=zero) for _ in range(2))
    metrics = learner.step(bad, lr=0.01)
    assert (metrics["nonfinite"], metrics["updates"]) == (1, 0)
    for each in (learner, untouched):
        assert each.step(groups_of(1), lr=0.01)["updates"] == 1
    assert_same(state_of(learner, "weights"), state_of(untouched, "weights"), tolerance=0)


def test_the_gradient_is_clipped_and_its_norm_reported():
    plain, groups = tiny_model(), groups_of(2)
    gradient = plain_gradient(plain, plain, plain, groups, PLAIN_LOSS)
    norm = torch.cat([value.flatten() for value in gradient.values()]).norm().item()
    learner = learner_of(tiny_model(), grad_clip=norm / 4)
    assert learner.step(groups, lr=1e-3)["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert_same(first_gradient(learner), {name: value / 4 for name, value in gradient.items()})


def test_the_warm_start_minimises_cross_entropy_on_actions_and_becomes_the_reference():
    path = [Node(observation_ids=[3, 4]), Node(action_ids=[5, 6], observation_ids=[7]), Node(action_ids=[8])]
    scores = plain_scores(tiny_model(), [3, 4], [5, 6, 7, 8])
    model = tiny_model()
    learner = learner_of(model, LossConfig(kl=0.1), temperature=0.5, reference=tiny_model())
    losses = list(learner.warm_start([path], WarmStartConfig(demonstrations=1, epochs=30, lr=0.02), seed=0))
    assert losses[0] == pytest.approx(-(scores[0] + scores[1] + scores[3]) / 3, rel=1e-5)
    assert losses[-1] < 0.1
    assert plain_scores(model, [3, 4], [5, 6, 7])[2] < -2  # The observation was not taught.
    assert not any(moment.any() for moment in state_of(learner, "exp_avg").values())
    assert learner.step(groups_of(0), lr=1e-3)["kl"] == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 10**6), st.integers(1, 60))
@settings(max_examples=25)
def test_packs_keep_to_their_budget_and_share_every_common_prefix(seed, budget):
    episodes = [path for group in groups_of(seed) for path in group.kept_paths()]
    paths = [Path.of(nodes, 1.0) for nodes in episodes]
    assert all(
        tokens_of(nodes)[: len(path.tokens)] == path.tokens
        for nodes, path in zip(episodes, paths, strict=True)
    )
    packs = pack_paths(paths, budget)
    assert sum(len(pack.paths) for pack in packs) == len(paths)
    for pack in packs:
        prefixes = {tuple(path.tokens[:end]) for path in pack.paths for end in range(1, len(path.tokens))}
        assert len(pack.tokens) == len(prefixes)
        assert len(pack.tokens) <= budget or pack.is_chain()


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("budget", [100, 700, 10_000])
def test_ranks_get_every_path_once_in_as_many_packs_and_about_as_many_tokens(ranks, budget):
    rng = random.Random(0)
    paths = [Path([number, *[7] * rng.randint(5, 40)], [1], [], 1.0, weight=1.0) for number in range(200)]
    shares = [pack_paths(paths, budget, rank=rank, ranks=ranks) for rank in range(ranks)]
    trained = [path for packs in shares for pack in packs for path in pack.paths if path.weight]
    assert sorted(path.tokens[0] for path in trained) == list(range(200))
    assert len({len(packs) for packs in shares}) == 1
    assert max(len(pack.tokens) for packs in shares for pack in packs) <= budget
    tokens = [sum(len(pack.tokens) for pack in packs) for packs in shares]
    assert max(tokens) <= 1.1 * sum(tokens) / ranks


def test_without_zero_one_rank_takes_the_same_steps_and_checkpoints_go_both_ways():
    def learner_at(stage):
        return Learner(tiny_model(), LearnerConfig(zero=stage, grad_clip=0.01), LossConfig(), 1.0)

    plain, sharded, groups = learner_at(1), learner_at(2), groups_of(0, 4, tiny_model(), 1.0)
    assert [each.optimizer.engine.zero_optimization_stage() for each in (plain, sharded)] == [0, 2]
    for _ in range(2):
        first, second = (each.step(groups, lr=1e-3)["grad_norm"] for each in (plain, sharded))
        assert first == pytest.approx(second, rel=1e-5) and first > 0.01
        for kind in ("weights", "exp_avg", "exp_avg_sq"):
            assert_same(state_of(plain, kind), state_of(sharded, kind))
        states = [each.optimizer.snapshot_state() for each in (plain, sharded)]
        plain, sharded = learner_at(1), learner_at(2)
        plain.optimizer.load_state(states[1])
        sharded.optimizer.load_state(states[0])


def test_a_balanced_warm_start_spreads_long_episodes_evenly_over_its_batches():
    episodes = [[Node(observation_ids=[n])] * (3 if n < 4 else 2) for n in range(16)]
    config = WarmStartConfig(demonstrations=16, epochs=1, balanced=True)
    batches = list(_warm_start_batches(episodes, config, seed=0))
    assert [sorted(map(len, batch)) for batch in batches] == [[2, 2, 2, 3]] * 4
    assert sorted(each[0].observation_ids[0] for batch in batches for each in batch) == list(range(16))
