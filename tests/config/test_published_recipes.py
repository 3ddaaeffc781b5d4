from pathlib import Path

import pytest
import yaml

from raypipe.config.loading import load_recipe, shipped_recipes
from raypipe.launch.layout import lay_out

NODES = yaml.safe_load((Path(__file__).parents[2] / "cluster.yaml").read_text())["available_node_types"]
GPU_BYTES = {"p4de.24xlarge": 80e9, "g6e.12xlarge": 48e9, "g5.12xlarge": 24e9}
MODELS = {
    "qwen2.5-1.5b": ("Qwen/Qwen2.5-1.5B", 1.6e9),
    "qwen2.5-3b": ("Qwen/Qwen2.5-3B", 3.1e9),
    "qwen2.5-7b": ("Qwen/Qwen2.5-7B", 7.7e9),
    "qwen2.5-14b": ("Qwen/Qwen2.5-14B", 14.8e9),
    "llama-3.2-3b": ("meta-llama/Llama-3.2-3B", 3.3e9),
}
PARAMETERS = dict(MODELS.values())
TASKS = {
    "single-hop": ["nq-train", "nq-test", "triviaqa-test", "popqa-test"],
    "multi-hop": ["hotpotqa-train", "hotpotqa-dev", "2wikimultihopqa-dev", "musique-dev", "bamboogle-test"],
}
TREES = [f"tree-grpo/{model}-{task}" for model in MODELS for task in TASKS]
BAPO = [f"bapo/qwen2.5-{size}" for size in ("3b", "7b", "14b")]
WEB = "tree-grpo/qwen2.5-14b-web"
PUBLISHED = [name + ending for name in [*TREES, *BAPO, "tgpr/qwen2.5-7b", WEB] for ending in ("", "-grpo")]
VALUES = {
    "run": {"steps": 180, "checkpoint_every": 60},
    "data": {"epochs": 2, "corpus": "pulled:wiki-18-corpus"},
    "env": {
        "think": True,
        "max_turns": 3,
        "max_action_tokens": 500,
        "max_observation_tokens": 500,
        "max_context_tokens": 4096,
    },
    "expansion": {"kind": "random", "trees": 2, "branches": 2, "rounds": 1, "keep": 3},
    "reward": {"metric": "em"},
    "generator": {"temperature": 1},
    "retriever": {"kind": "dense", "encoder": "intfloat/e5-base-v2", "top_k": 3},
    "flow": {"groups_per_step": 512},
    "learner": {
        "lr": 1e-6,
        "schedule": "constant",
        "warmup_steps": int(0.285 * 180),
        "weight_decay": 0.01,
        "grad_clip": 1,
        "updates_per_step": 8,
    },
    "loss": {"clip_low": 0.2, "clip_high": 0.2, "dual_clip": 3, "kl": 0.001, "entropy": 0.001},
    "eval": {"every": 60, "limit": None},
}


def gpu_bytes(role):
    return GPU_BYTES[NODES[role]["node_config"]["InstanceType"]]


def room_for(role, gpus):
    """How many actors of this role, with so many GPUs each, the cluster holds at its largest."""
    offered = NODES[role]["resources"]
    on_a_node = min(offered[f"raypipe_{role}"], offered["CPU"], offered["GPU"] // gpus)
    return on_a_node * NODES[role]["max_workers"]


def test_the_published_recipes_are_listed_and_their_parts_are_not():
    assert {name for name in shipped_recipes() if name.startswith(("tree-grpo/", "bapo/", "tgpr/"))} == set(
        PUBLISHED
    )


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_is_valid_and_named_for_its_file(name):
    assert load_recipe(name).run.name == name.rpartition("/")[2]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_the_published_values_hold(model, task):
    recipe = load_recipe(f"tree-grpo/{model}-{task}")
    values = recipe.model_dump()
    assert {name: {key: values[name][key] for key in keys} for name, keys in VALUES.items()} == VALUES
    assert (recipe.model.name, recipe.model.device) == (MODELS[model][0], "cuda")
    assert (recipe.advantage, recipe.model.lora, recipe.warm_start) == ("tree+group", None, None)
    files = [f"pulled:{stem}" for stem in TASKS[task]]
    assert (recipe.data.train, recipe.data.test) == (files[:1], files[1:])


@pytest.mark.parametrize("name", [*TREES, "lora"])
def test_a_control_differs_only_in_expansion_advantage_warm_up_and_name(name):
    expected = load_recipe(name).model_dump() | {
        "expansion": {"kind": "chains", "chains": 4},
        "advantage": "group",
    }
    expected["run"]["name"] += "-grpo"
    if name in TREES:
        expected["learner"]["warmup_steps"] = 90
    assert load_recipe(f"{name}-grpo").model_dump() == expected


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_workers_fit_the_cluster(name):
    recipe = load_recipe(name)
    assert recipe.generator.max_workers <= room_for("generator", recipe.generator.tensor_parallel)
    assert recipe.learner.workers <= room_for("learner", 1)
    assert not recipe.index or recipe.retriever.max_workers <= room_for("retriever", recipe.retriever.gpus)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_weights_and_the_index_leave_room_on_their_gpus(name):
    recipe = load_recipe(name)
    parameters = PARAMETERS[recipe.model.name.removesuffix("-Instruct")]
    # Bytes a parameter: bf16 weights 2, fp32 gradients 4, master weights and Adam 12; the KL reference 2.
    sharded = {1: 12, 2: 16, 3: 18}[recipe.learner.zero]
    per_parameter = sharded / recipe.learner.workers + (18 - sharded) + 2
    assert parameters * per_parameter < 0.8 * gpu_bytes("learner")
    engine = recipe.generator.tensor_parallel * recipe.generator.gpu_memory * gpu_bytes("generator")
    assert 2 * parameters < engine / 2
    index = 21_015_324 * 768 * 2
    assert not recipe.index or index < 0.8 * recipe.retriever.gpus * gpu_bytes("retriever")


def test_the_lora_recipe_shares_one_gpu_and_reads_the_prepared_files():
    recipe, prepared = load_recipe("lora"), load_recipe("hotpotqa")
    assert recipe.model.lora and recipe.retriever.kind == "bm25"
    assert (recipe.generator.workers, recipe.learner.workers) == (1, 1)
    assert lay_out(recipe, {"GPU": 1}, can_grow=False).recipe.generator.gpu_memory is None
    assert recipe.data == prepared.data


@pytest.mark.parametrize("name", ["tgpr/qwen2.5-7b", "tgpr/qwen2.5-7b-grpo"])
def test_tgpr_lets_a_long_search_finish_and_evaluates_a_sample_while_it_trains(name):
    recipe = load_recipe(name)
    assert recipe.flow.max_staleness >= 4
    assert recipe.eval.limit_of("test") * recipe.eval.samples <= 5000
    # At most 160 programs of 1,024 tokens and as much feedback, with 16 bytes for each token.
    waiting = recipe.flow.max_staleness * recipe.flow.groups_per_step
    assert waiting * 160 * 2048 * 16 < recipe.flow.max_queue_bytes


@pytest.mark.parametrize(("overrides", "staleness"), [([], 1), (["flow.max_staleness=2"], 2)])
def test_a_run_of_tgpr_from_the_first_release_keeps_its_staleness_and_its_whole_evaluation(
    tmp_path, overrides, staleness
):
    then = load_recipe("tgpr/qwen2.5-7b", ["flow.max_staleness=1", "eval.limit=null"]).model_dump(mode="json")
    del then["cluster"]["divide"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(then))
    (tmp_path / "summary.json").write_text('{"job": "train"}')
    now = load_recipe("tgpr/qwen2.5-7b", [f"run.dir={tmp_path}", *overrides])
    assert (now.flow.max_staleness, now.eval.limit) == (staleness, None)


@pytest.mark.parametrize("name", BAPO)
def test_bapos_published_values_hold(name):
    recipe, control = load_recipe(name), load_recipe(f"{name}-grpo")
    groups, loss = recipe.flow.groups_per_step, recipe.loss
    assert recipe.model.name.lower() == f"qwen/{name.removeprefix('bapo/')}-instruct"
    assert (groups, recipe.expansion.chains, groups // recipe.learner.updates_per_step) == (64, 8, 16)
    assert recipe.run.steps == 2 * (5000 // groups)
    assert (loss.clip_low, loss.clip_high, loss.kl, loss.entropy) == (0.1, 0.1, 0.001, 0.001)
    assert (recipe.retriever.top_k, recipe.env.max_turns, recipe.eval.period("validation")) == (5, 3, 1)
    assert {key for key, value in recipe if value != getattr(control, key)} == {"run", "env", "boundary"}


def test_the_control_on_the_sample_world_differs_only_in_the_boundary_reward():
    recipe, control = load_recipe("bapo-world"), load_recipe("bapo-world-grpo")
    assert {key for key, value in recipe if value != getattr(control, key)} == {"run", "boundary"}
    assert recipe.run.steps == control.run.steps
