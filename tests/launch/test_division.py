from functools import cache

import pytest

from raypipe.commands import memory
from raypipe.config.loading import load_recipe, make_recipe, shipped_recipes
from raypipe.config.roles import ModelConfig
from raypipe.launch.layout import lay_out
from raypipe.models.memory import model_size
from raypipe.store.directory import public_values
from raypipe.util.errors import InputError
from tests.shapes import SHAPES, save_shape

PAPERS = [name for name in shipped_recipes() if name.startswith(("tree-grpo/", "bapo/", "tgpr/"))]
UP_TO_7B = [name for name in PAPERS if "14b" not in name]
SEARCH = "tree-grpo/qwen2.5-7b-multi-hop"
JUDGE = "llm_judge.model=Qwen/Qwen2.5-7B-Instruct"


def on_machine(name, gpus, *overrides, trains=True):
    return lay_out(load_recipe(name, overrides), {"CPU": 96, "GPU": gpus}, False, trains)


def gpus_of(layout):
    return {role.name: role.min_workers * role.gpus for role in layout.roles if role.gpus * role.min_workers}


@pytest.fixture(scope="module")
def size_of(tmp_path_factory):
    @cache
    def size(shape):
        folder = save_shape(shape, tmp_path_factory.mktemp("shape"))
        return model_size(ModelConfig(name=str(folder), device="cuda"))

    return lambda name: size(next(shape for shape in SHAPES if shape in name))


@pytest.mark.parametrize("name", UP_TO_7B)
def test_a_papers_recipe_divides_eight_gpus_and_fits_cards_of_80_gb(name, size_of):
    recipe = load_recipe(name)
    layout = lay_out(recipe, {"CPU": 96, "GPU": 8}, can_grow=False)
    expected = (
        {"generator": 2, "learner": 5, "retriever": 1} if recipe.index else {"generator": 3, "learner": 5}
    )
    assert gpus_of(layout) == expected
    assert layout.generator.max_workers == layout.generator.min_workers
    assert gpus_of(lay_out(load_recipe(name, ["cluster.gpus=8"]), {}, can_grow=True)) == expected
    assert memory.learner_memory(layout.recipe, size_of(name)).each_gpu < 0.8 * 80e9
    assert memory.generator_memory(layout.recipe, size_of(name)).each_gpu < 0.5 * 80e9
    # Nothing that decides what is learned has changed.
    changed = {key for key, section in layout.recipe if section != getattr(recipe, key)}
    assert changed <= {"generator", "learner", "retriever"}
    assert layout.recipe.learner == recipe.learner.model_copy(update={"workers": 5})


@pytest.mark.parametrize("name", ["bapo/qwen2.5-7b", SEARCH])
def test_a_local_judge_gets_a_gpu_of_its_own_and_the_learner_still_fits(name, size_of):
    layout = on_machine(name, 8, JUDGE)
    assert gpus_of(layout) == {"generator": 2, "learner": 4, "retriever": 1, "LLM judge": 1}
    assert memory.learner_memory(layout.recipe, size_of(name)).each_gpu < 0.85 * 80e9


@pytest.mark.parametrize("name", PAPERS)
def test_a_larger_cluster_keeps_the_recipes_own_layout(name):
    recipe = load_recipe(name)
    for resources, can_grow in [({"GPU": 16}, False), ({"GPU": 64}, False), ({"GPU": 8}, True)]:
        layout = lay_out(recipe, resources, can_grow)
        assert (layout.division, layout.learner.min_workers) == ({}, 8)
        assert layout.generator.max_workers == recipe.generator.max_workers


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["learner.workers=4"], (3, 4, 1)),
        (["generator.workers=1"], (1, 6, 1)),
        (["generator.workers=4"], (4, 3, 1)),  # It is the recipe's own value, and was still meant.
        (["retriever.gpus=2"], (2, 4, 2)),
        (["retriever.gpus=0"], (3, 5, 0)),
        (["generator={workers: 3}", "learner.workers=4"], (3, 4, 1)),
        (["generator.workers=2", "learner.workers=2"], (2, 2, 4)),
        (["generator.workers=2", "learner.workers=2", "cluster.gpus=4"], (2, 2, 4)),
        (["generator.tensor_parallel=2"], (2, 5, 1)),
        (["cluster.gpus=7"], (2, 4, 1)),
    ],
)
def test_what_the_user_sets_is_kept_and_the_rest_is_divided(overrides, expected):
    gpus = gpus_of(on_machine(SEARCH, 8, *overrides))
    assert (gpus["generator"], gpus["learner"], gpus.get("retriever", 0)) == expected


def test_a_file_that_extends_a_recipe_keeps_its_own_workers_also_once_it_is_stored(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"extends: {SEARCH}\nlearner:\n  workers: 6\n")
    stored = make_recipe(public_values(load_recipe(str(tmp_path / "mine.yaml"))), [], "The stored recipe")
    assert gpus_of(lay_out(stored, {"GPU": 8}, False)) == {"generator": 1, "learner": 6, "retriever": 1}


@pytest.mark.parametrize(("gpus", "limit"), [(8, "null"), (64, 8)])
def test_workers_that_leave_no_room_are_refused_with_every_key(gpus, limit):
    keys = "retriever.gpus = 1, generator.workers = 1, learner.workers = 7"
    with pytest.raises(InputError, match=f"need 9 GPUs, and do not fit on 8 GPUs. They have {keys}"):
        on_machine(SEARCH, gpus, "learner.workers=7", f"cluster.gpus={limit}")


def test_a_14b_recipe_is_not_squeezed_onto_one_machine():
    with pytest.raises(InputError, match=r"need 16 GPUs, and do not fit on 8 GPUs.*retriever\.gpus = 4"):
        on_machine("bapo/qwen2.5-14b", 8)


def test_a_retriever_with_nodes_of_its_own_keeps_their_gpus():
    layout = lay_out(load_recipe(SEARCH, ["cluster.gpus=8"]), {"raypipe_roles": 1}, can_grow=True)
    assert gpus_of(layout) == {"generator": 3, "learner": 5, "retriever": 4}


@pytest.mark.parametrize(
    ("gpus", "overrides", "expected"),
    [
        (1, [], (0.5, 0.5)),
        (2, [], (1, 1)),
        (8, [], (4, 4)),
        (64, [], (4, 4)),
        (8, ["cluster.gpus=1"], (0.5, 0.5)),
        (8, ["learner.workers=1"], (7, 1)),
        (8, ["generator.max_workers=2"], (2, 6)),
    ],
)
def test_the_lora_recipe_shares_one_gpu_or_fills_a_machine(gpus, overrides, expected):
    assert tuple(gpus_of(on_machine("lora", gpus, *overrides)).values()) == expected


def test_an_evaluation_takes_fewer_generators_on_a_small_machine_and_never_more():
    assert gpus_of(on_machine(SEARCH, 4, trains=False)) == {"generator": 3, "retriever": 1}
    assert gpus_of(on_machine("lora", 8, trains=False)) == {"generator": 1}
