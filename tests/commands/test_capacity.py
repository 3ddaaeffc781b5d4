import pytest

from raypipe.commands import capacity, plan
from raypipe.config.loading import load_recipe
from raypipe.launch import nvidia
from raypipe.launch.nodes import Cluster
from tests.shapes import save_shape

WEIGHTS = 2 * 7_615_616_512  # Qwen2.5-7B in bf16


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Plan TGPR's recipe for 7B on a machine of this size. Its data and its tokenizer are not at hand."""
    monkeypatch.setattr(plan, "_model", lambda _: "")
    model = save_shape("qwen2.5-7b", tmp_path)

    def make(*overrides, cluster=None, gpus=8, card=85e9, free=1000e9, shared=500e9, driver=(13, 0)):
        for module in (plan, capacity):
            monkeypatch.setattr(module, "this_machine", lambda: {"CPU": 96, "GPU": gpus})
        monkeypatch.setattr(capacity, "card_bytes", lambda: card)
        monkeypatch.setattr(capacity, "free_memory", lambda: free)
        monkeypatch.setattr(capacity, "_free_shared_memory", lambda: shared)
        monkeypatch.setattr(nvidia, "driver_cuda", lambda: driver)
        monkeypatch.setattr(nvidia, "_built_for", lambda: {"torch": 13})
        settings = [f"model.name={model}", "generator.engine=vllm", "sandbox.kind=unsafe", *overrides]
        return plan.make_plan(load_recipe("tgpr/qwen2.5-7b", settings), cluster)

    return make


def test_a_plan_on_one_machine_shows_the_division_and_each_ranks_snapshots(planned):
    result = planned()
    learner = next(role for role in result["roles"] if role["role"] == "learner")
    assert (result["gpus"], result["division"]["learner.workers"], result["warnings"]) == (8, 5, [])
    assert learner["memory_gb"] == pytest.approx(1 + 7.616 * (2 + 12) / 5, abs=0.1)
    assert result["checks"]["gpus"] == {"ok": True, "detail": "the driver runs up to CUDA 13.0"}
    assert result["checks"]["weights"]["ok"]
    assert result["roles"][0]["memory_gb"] == pytest.approx(1 + 7.616 * 2, abs=0.1)  # vLLM's staged copy


def test_a_plan_for_more_gpus_than_this_machine_has_does_not_judge_this_machine(planned):
    result = planned("cluster.gpus=8", gpus=2, free=16e9, driver=(12, 2))
    assert (result["gpus"], result["checks"]["gpus"]["ok"], result["checks"]["weights"]["ok"]) == (
        8,
        True,
        True,
    )


def test_an_old_driver_fails_the_plan(planned):
    assert "Install driver 580 or later" in planned(driver=(12, 8))["checks"]["gpus"]["detail"]


def test_a_division_that_the_cards_cannot_hold_fails_and_the_users_own_is_only_warned_of(planned):
    check = planned(card=40e9)["checks"]["gpus"]
    assert not check["ok"] and "has 40.0 GB" in check["detail"] and "learner.workers=5" in check["detail"]
    result = planned("learner.workers=5", card=40e9)
    assert result["checks"]["gpus"]["ok"] and "has 40.0 GB" in result["warnings"][0]


def test_a_private_object_store_grows_past_rays_default_to_hold_five_versions_and_the_queue(planned):
    result = planned(free=200e9)  # Ray would take 60 GB.
    assert f"has {1.05 * (5 * WEIGHTS + 4e9) / 1e9:.1f} GB" in result["checks"]["weights"]["detail"]
    assert result["warnings"] == []


def test_a_small_shared_memory_fails_the_plan(planned):
    check = planned(shared=64e6)["checks"]["weights"]
    assert not check["ok"] and "has 10.0 GB" in check["detail"] and "--shm-size" in check["detail"]


@pytest.mark.parametrize(("store", "is_ok", "warnings"), [(20e9, False, 0), (50e9, True, 1), (62e9, True, 0)])
def test_a_heads_object_store_is_checked_against_four_versions(planned, store, is_ok, warnings):
    result = planned(cluster=Cluster([{"CPU": 8, "object_store_memory": store}], can_grow=True), gpus=0)
    assert (result["checks"]["weights"]["ok"], len(result["warnings"])) == (is_ok, warnings)
    said = " ".join([result["checks"]["weights"]["detail"], *result["warnings"]])
    assert ("--object-store-memory=69000000000" in said) == (store < 4 * WEIGHTS)
