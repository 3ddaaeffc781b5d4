"""Compares a learner of two real processes with one of a single process, and with the plain gradient."""

import random
import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from raypipe.config.method import LossConfig, WarmStartConfig
from raypipe.config.roles import LearnerConfig, LoraConfig
from raypipe.launch.restoring import read_together
from raypipe.learning import scorer
from raypipe.learning.learner import Learner
from raypipe.learning.sharding import set_collective_timeout
from raypipe.models.buckets import snapshot
from raypipe.models.lora import add_adapter
from raypipe.store.checkpoints import commit_checkpoint, list_checkpoints, save_checkpoint, write_share
from raypipe.tree import Group, Node, Tree
from raypipe.util.errors import InputError
from raypipe.util.storage import Folder
from tests.command import result_of
from tests.learning.plain import assert_same, first_gradient, plain_gradient, random_group, state_of
from tests.stored_run import Written
from tests.tiny import VOCABULARY, plain_scores, tiny_model

BUDGETS = (1000, 55, 1)
DTYPES = (torch.float32, torch.bfloat16)
SHARDINGS = {
    "zero 1": {},
    "zero 2": {"zero": 2},
    "zero 3": {"zero": 3},
    "zero 1, offloaded": {"offload": "optimizer"},
    "zero 2, offloaded": {"zero": 2, "offload": "optimizer", "recompute": True},
    "zero 3, offloaded": {"zero": 3, "offload": "all", "recompute": True},
}
WITH_KL = LossConfig(kl=0.3, entropy=0.01)
THREE = {"updates": torch.tensor(4), "a": torch.arange(6.0).view(2, 3), "b": torch.ones(2).bfloat16()}
EPISODE = [Node(observation_ids=[3, 4]), Node(action_ids=[5, 6, 7])]


def uneven_batch(lengths=(3, 50, 7, 200, 20)):
    rng, groups = random.Random(0), []
    for length, advantage in zip(lengths, (1.0, -0.5, 2.0, 0.3, -1.0), strict=False):
        ids = rng.choices(range(3, 500), k=length)
        leaf = Node(0, ids, plain_scores(tiny_model(), [9], ids), kept=True, advantage=advantage)
        groups.append(Group(length, "d", "p", 0, [Tree([Node(observation_ids=[9]), leaf])]))
    return groups


def next_batch():
    return [random_group(random.Random(seed), 0, tiny_model()) for seed in (5, 6, 8)]


def learner_of(budget=1000, dtype=torch.float32, seed=0, **settings):
    config = LearnerConfig(micro_batch_tokens=budget, grad_clip=1e9, **settings)
    return Learner(tiny_model(seed=seed).to(dtype), config, LossConfig(), temperature=1.0)


def distance(one, other):
    return torch.cat([(one[name] - other[name]).flatten() for name in other]).norm()


def whole_run(is_lora, **settings):
    """Make every kind of call in a run's order. One rank is empty in the warm start and the second step."""
    model = tiny_model(tie_word_embeddings=is_lora)
    if is_lora:
        add_adapter(model, LoraConfig(rank=4))
    config = LearnerConfig(micro_batch_tokens=60, updates_per_step=2, **settings)
    learner = Learner(model, config, WITH_KL, 1.0, None if is_lora else tiny_model(tie_word_embeddings=False))
    list(learner.warm_start([EPISODE], WarmStartConfig(demonstrations=1, lr=1e-3), seed=0))
    metrics = []
    for groups in (uneven_batch(), uneven_batch([30]), next_batch()):
        learner.probe([5, 6, 7])
        metrics.append(learner.step(groups, lr=1e-3))
    return {
        "weights": {name: value.clone() for name, value in learner.weights()},
        "moments": state_of(learner, "exp_avg"),
        "metrics": [each[name] for each in metrics for name in ("kl", "loss", "grad_norm")],
        "probe": learner.probe([5, 6, 7]).logprobs,
    }


def save_together(learner, checkpoints):
    rank, parts = dist.get_rank(), [None, None]
    dist.all_gather_object(
        parts, write_share(checkpoints, 1, learner.optimizer.snapshot_state(), {}, {}, rank, 2)
    )
    if rank == 0:
        commit_checkpoint(checkpoints, 1, parts[0] | parts[1])
    dist.barrier()
    return list_checkpoints(checkpoints)[0]


def read_three_files(folder):
    """Return what this rank gets from a checkpoint of one writer, the files that it read, and an error."""
    checkpoint, names = list_checkpoints(Folder(f"{folder}/three"))[0], []
    read = Folder.read
    with patch.object(Folder, "read", lambda self, name: names.append(name) or read(self, name)):
        tensors = dict(read_together(checkpoint, "cpu"))
    checkpoint.checksums["tensors-00001.safetensors"] += 1
    with pytest.raises(InputError) as error:
        list(read_together(checkpoint, "cpu"))
    return tensors, names, str(error.value)


def rank_main(rank, folder):
    torch.set_num_threads(1)
    scorer._LOGITS_PER_CHUNK = 16 * VOCABULARY  # So that the ranks have unequal numbers of chunks.
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    set_collective_timeout("cpu", 12345)
    results = {"three files": read_three_files(folder)}
    for name, settings in SHARDINGS.items():
        for budget in BUDGETS:
            learner = learner_of(budget, **settings)
            learner.step(uneven_batch(), lr=1e-3)
            results[name, budget] = first_gradient(learner)
        for is_lora in (False, True):
            results[name, "run", is_lora] = whole_run(is_lora, **settings)
        for dtype in DTYPES:
            learner = learner_of(55, dtype, **settings)
            learner.step(uneven_batch(), lr=1e-3)
            results[name, "gradient", dtype] = first_gradient(learner)
            results[name, "probe", dtype] = learner.probe([5, 6, 7]).logprobs
            checkpoint = save_together(learner, Folder(f"{folder}/{name}-{dtype}"))
            results[name, "state", dtype] = dict(learner.optimizer.state())
            restored = learner_of(55, dtype, seed=9, **settings)
            restored.optimizer.load_state(read_together(checkpoint, "cpu"))
            for which, each in (("next", learner), ("restored", restored)):
                each.step(next_batch(), lr=1e-3)
                results[name, which, dtype] = state_of(each, "weights")
            results[name, "moments", dtype] = state_of(learner, "exp_avg")
    model = tiny_model()
    learner = Learner(model, LearnerConfig(zero=3), LossConfig(), 1.0)
    results["share"] = snapshot(learner.weights(), rank, 2)
    results["timeout"] = learner.optimizer.engine.data_parallel_group._get_backend(
        torch.device("cpu")
    ).options._timeout
    results["held"] = sum(parameter.ds_tensor.numel() for parameter in model.parameters())
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with patch("raypipe.models.buckets.in_buckets", lambda named: ({name: value} for name, value in named)):
        save_checkpoint(Folder(f"{folder}/three"), 1, THREE.items(), {}, {})
    torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
    return folder, torch.load(folder / "0.pt", weights_only=False)


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_the_gradient_depends_on_neither_micro_batches_nor_ranks(two_ranks, sharding, budget):
    """Rules out a loss that is a mean of per-micro-batch means."""
    plain = tiny_model()
    assert_same(
        two_ranks[1][sharding, budget], plain_gradient(plain, plain, plain, uneven_batch(), LossConfig())
    )


@pytest.mark.parametrize("is_lora", [False, True])
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_ranks_make_the_updates_of_one_also_when_a_rank_is_empty(two_ranks, one_rank, sharding, is_lora):
    """Rules out a hang from unequal numbers of backward passes: two ranks get five leaves, and then one."""
    two, one = two_ranks[1][sharding, "run", is_lora], whole_run(is_lora)
    assert_same(two["moments"], one["moments"], tolerance=1e-3)
    assert_same(two["weights"], one["weights"], tolerance=1e-4)
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-3, abs=1e-6)
    assert two["probe"] == pytest.approx(one["probe"], abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_each_rank_writes_about_half_of_a_checkpoint_and_together_each_tensor_once(
    two_ranks, sharding, dtype
):
    checkpoint = list_checkpoints(Folder(f"{two_ranks[0]}/{sharding}-{dtype}"))[0]
    expected, stored = two_ranks[1][sharding, "state", dtype], list(checkpoint.tensors())
    assert len(stored) == len(expected)
    torch.testing.assert_close(dict(stored), expected, rtol=0, atol=0)
    first, second = (len(checkpoint.read(name)) for name in checkpoint.tensor_files())
    assert 0.5 < first / second < 2


def test_each_file_is_read_by_one_rank_and_both_get_its_tensors_or_its_error(two_ranks):
    for rank, files in enumerate([(0, 2), (1,)]):
        tensors, names, error = torch.load(two_ranks[0] / f"{rank}.pt", weights_only=False)["three files"]
        torch.testing.assert_close(tensors, THREE, rtol=0, atol=0)
        assert names == [f"tensors-0000{number}.safetensors" for number in files]
        assert "tensors-00001.safetensors in the checkpoint" in error


def test_the_ranks_publish_each_weight_once(two_ranks):
    shares = [torch.load(two_ranks[0] / f"{rank}.pt", weights_only=False)["share"] for rank in (0, 1)]
    ((first,), (second,)) = shares
    assert not first.keys() & second.keys()
    torch.testing.assert_close(first | second, dict(tiny_model().named_parameters()), rtol=0, atol=0)


def test_deepspeeds_collectives_get_our_timeout(two_ranks):
    """With the default, a rank that waits for a slow checkpoint or evaluation would abort the run."""
    assert two_ranks[1]["timeout"].total_seconds() == 12345


def test_at_stage_3_a_rank_holds_half_of_the_weights(two_ranks):
    assert two_ranks[1]["held"] == tiny_model().num_parameters() // 2


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_two_ranks_agree_with_one_in_bf16(two_ranks, one_rank, sharding):
    alone = learner_of(55, torch.bfloat16)
    alone.step(uneven_batch(), lr=1e-3)
    assert_same(two_ranks[1][sharding, "gradient", torch.bfloat16], first_gradient(alone), tolerance=0.02)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_checkpoint_of_two_ranks_continues_on_one_and_on_two(two_ranks, one_rank, sharding, dtype):
    """Rules out optimizer state that can be loaded only by the same number of ranks."""
    folder, results = two_ranks
    alone = learner_of(55, dtype, seed=9)
    alone.optimizer.load_state(list_checkpoints(Folder(f"{folder}/{sharding}-{dtype}"))[0].tensors())
    before = {name: value.clone() for name, value in state_of(alone, "weights").items()}
    alone.step(next_batch(), lr=1e-3)
    ours, following = state_of(alone, "weights"), results[sharding, "next", dtype]
    if dtype == torch.float32:
        assert_same(ours, following, tolerance=1e-5)
    else:
        # Adam can turn rounding in a tiny gradient into a full step, so only the moments agree elementwise.
        assert_same(state_of(alone, "exp_avg"), results[sharding, "moments", dtype], tolerance=0.02)
        assert distance(ours, following) < 0.03 * distance(before, following)
    assert_same(results[sharding, "restored", dtype], following, tolerance=0)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_checkpoint_of_two_ranks_exports_as_the_model_that_they_trained(
    two_ranks, model_folder, tmp_path, sharding
):
    """Rules out an export that lacks the training."""
    folder, results = two_ranks
    run = Written(tmp_path / "run", model_folder)
    shutil.copytree(folder / f"{sharding}-{torch.float32}", run.path / "checkpoints")
    model = AutoModelForCausalLM.from_pretrained(result_of("export", run.path, tmp_path / "model")["path"])
    assert plain_scores(model, [5], [6, 7]) == pytest.approx(
        results[sharding, "probe", torch.float32], abs=1e-5
    )
    assert plain_scores(model, [5], [6, 7]) != pytest.approx(
        plain_scores(tiny_model(), [5], [6, 7]), abs=1e-3
    )
