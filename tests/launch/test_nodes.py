import pytest

from raypipe.config.loading import load_recipe
from raypipe.launch.nodes import Cluster, lay_out_on, learner_fits_one_node
from raypipe.util.errors import InputError

SEARCH = load_recipe("tree-grpo/qwen2.5-7b-multi-hop")
HEAD = {"CPU": 8}


def machines(*gpus):
    return [HEAD, *({"CPU": 32, "GPU": each} for each in gpus)]


def test_a_fixed_cluster_of_one_machine_is_divided_like_that_machine():
    layout = lay_out_on(SEARCH, Cluster(machines(8)))
    assert (layout.learner.min_workers, layout.is_local, layout.learner_goes_first) == (5, False, True)


@pytest.mark.parametrize(
    ("recipe", "nodes", "cause"),
    [
        (SEARCH, machines(), "but there are 0 GPUs"),
        (load_recipe("bapo/qwen2.5-14b"), machines(8), "do not fit on 8 GPUs"),
        (SEARCH, machines(*[2] * 8), r"the retriever asks for 1 x \(4 GPU\), and the nodes have room for 0"),
        (
            SEARCH,
            [{"raypipe_roles": 1}, {"CPU": 32, "GPU": 16, "raypipe_learner": 8, "raypipe_retriever": 1}],
            r"the generator asks for 4 x \(.*raypipe_generator\), and the nodes have room for 0",
        ),
    ],
)
def test_what_a_fixed_cluster_can_never_hold_is_refused_and_an_autoscaler_is_asked_for_it(
    recipe, nodes, cause
):
    with pytest.raises(InputError, match=cause) as refusal:
        lay_out_on(recipe, Cluster(nodes))
    assert "retriever.gpus" in str(refusal.value)
    assert lay_out_on(recipe, Cluster(nodes, can_grow=True)).learner.min_workers == 8


def test_roles_that_each_fit_are_refused_if_they_do_not_fit_together():
    node = {
        "CPU": 2,
        "raypipe_roles": 1,
        "raypipe_learner": 2,
        "raypipe_generator": 1,
        "raypipe_retriever": 1,
    }
    with pytest.raises(InputError, match="together they ask for 3 CPU, and the nodes have 2"):
        lay_out_on(load_recipe("quickstart", ["learner.workers=2"]), Cluster([node]))


@pytest.mark.parametrize(
    ("gpus", "overrides", "is_on_one_node"),
    [
        ((8, 8), [], True),
        ((4, 4, 4, 4), [], False),
        # On one node the learner would leave no four GPUs together for the retriever.
        ((8, 3), ["learner.workers=6", "generator.workers=1"], False),
    ],
)
def test_the_learner_is_kept_on_one_node_if_it_and_the_others_then_fit(gpus, overrides, is_on_one_node):
    nodes = machines(*gpus)
    layout = lay_out_on(load_recipe("tree-grpo/qwen2.5-7b-multi-hop", overrides), Cluster(nodes))
    assert learner_fits_one_node(layout, nodes, can_grow=False) == is_on_one_node


def test_sandboxes_that_leave_the_head_need_their_cores():
    recipe = load_recipe("tgpr/qwen2.5-7b", ["tools.spread=true", "tools.workers=6", "sandbox.concurrency=8"])
    with pytest.raises(InputError, match=r"6 x \(8 CPU\), and the nodes have room for 5.*tools\.workers = 6"):
        lay_out_on(recipe, Cluster(machines(8)))


def test_two_ranks_spread_over_cpu_nodes_that_each_have_room_for_one():
    worker = {"CPU": 2, "raypipe_learner": 1, "raypipe_generator": 1}
    nodes = [{"CPU": 1, "raypipe_roles": 1, "raypipe_retriever": 1}, worker, worker]
    layout = lay_out_on(
        load_recipe("quickstart", ["learner.workers=2", "generator.workers=2"]), Cluster(nodes)
    )
    assert not learner_fits_one_node(layout, nodes, can_grow=False)


def test_nodes_that_an_autoscaler_starts_for_each_role_boot_side_by_side():
    assert not lay_out_on(SEARCH, Cluster([{"raypipe_roles": 1}], can_grow=True)).learner_goes_first
    assert lay_out_on(SEARCH, Cluster([HEAD], can_grow=True)).learner_goes_first
