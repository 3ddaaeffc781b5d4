"""Two real processes against one."""

import random

import pytest
import torch
import torch.distributed as dist

from raypipe.config.recipe import LearnerConfig, LossConfig
from raypipe.learning.learner import Learner
from raypipe.runs.checkpoints import list_checkpoints, save_checkpoint
from raypipe.storage import Folder
from raypipe.tree import Group, Node, Tree
from tests.learning.plain import assert_same, first_gradient, plain_gradient, random_group, state_of
from tests.tiny import plain_scores, tiny_model

BUDGETS = (1000, 210, 55, 1)  # Packs of four paths, so that a rank has nothing, down to one.
DTYPES = (torch.float32, torch.bfloat16)


def uneven_batch():
    rng, groups = random.Random(0), []
    for length, advantage in ((3, 1.0), (50, -0.5), (7, 2.0), (200, 0.3)):
        ids = rng.choices(range(3, 500), k=length)
        leaf = Node(0, ids, plain_scores(tiny_model(), [9], ids), kept=True, advantage=advantage)
        groups.append(Group(length, "d", "p", 0, [Tree([Node(observation_ids=[9]), leaf])]))
    return groups


def next_batch():
    return [random_group(random.Random(5), 0, tiny_model())]


def learner_of(budget=1000, dtype=torch.float32, seed=0):
    config = LearnerConfig(micro_batch_tokens=budget, grad_clip=1e9)
    return Learner(tiny_model(seed=seed).to(dtype), config, LossConfig(), temperature=1.0)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    results = {}
    for budget in BUDGETS:
        learner = learner_of(budget)
        learner.step(uneven_batch(), lr=1e-3)
        results[budget] = first_gradient(learner)
    for dtype in DTYPES:
        learner = learner_of(dtype=dtype)
        learner.step(uneven_batch(), lr=1e-3)
        results["gradient", dtype] = first_gradient(learner)
        save_checkpoint(Folder(f"{folder}/{rank}-{dtype}"), 1, learner.optimizer.state(), {}, {})
        restored = learner_of(dtype=dtype, seed=9)
        restored.optimizer.load_state(list_checkpoints(Folder(f"{folder}/{rank}-{dtype}"))[0].tensors())
        for name, each in (("next", learner), ("restored", restored)):
            each.step(next_batch(), lr=1e-3)
            results[name, dtype] = state_of(each, "weights")
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
    return folder, torch.load(folder / "0.pt", weights_only=False)


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_gradient_depends_on_neither_micro_batches_nor_ranks(two_ranks, one_rank, budget):
    """Pitfall 5."""
    plain = tiny_model()
    expected = plain_gradient(plain, plain, plain, uneven_batch(), LossConfig())
    alone = learner_of(budget)
    alone.step(uneven_batch(), lr=1e-3)
    assert_same(first_gradient(alone), expected)
    assert_same(two_ranks[1][budget], expected)


def test_two_ranks_agree_with_one_in_bf16(two_ranks, one_rank):
    alone = learner_of(dtype=torch.bfloat16)
    alone.step(uneven_batch(), lr=1e-3)
    assert_same(two_ranks[1]["gradient", torch.bfloat16], first_gradient(alone), tolerance=0.02)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_checkpoint_of_two_ranks_continues_on_one_and_on_two(two_ranks, one_rank, dtype):
    folder, results = two_ranks
    alone = learner_of(dtype=dtype, seed=9)
    alone.optimizer.load_state(list_checkpoints(Folder(f"{folder}/0-{dtype}"))[0].tensors())
    alone.step(next_batch(), lr=1e-3)
    assert_same(
        state_of(alone, "weights"), results["next", dtype], tolerance=1e-5 if dtype == torch.float32 else 1e-3
    )
    assert_same(results["restored", dtype], results["next", dtype], tolerance=0)
