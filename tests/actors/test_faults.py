"""Deliberate faults, in the real training loop in one process. tests/jobs has them on Ray."""

import asyncio
import errno
import itertools
import threading

import pytest
import torch

from actors.driver.run import run_recipe
from actors.workers import judge, publisher
from raypipe.config.loading import load_recipe
from raypipe.engines import torch_engine
from raypipe.engines.sampling import sample
from raypipe.engines.slot_model import SlotModel
from raypipe.learning.learner import Learner
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError, Lost, RunError
from tests.audit import audit, lines
from tests.tiny_run import tiny_overrides


@pytest.fixture
def train(model_folder, tmp_path):
    def run(*settings):
        common = ["warm_start=null", "eval.splits=[]", "env.max_action_tokens=4", "loss.entropy=0.1"]
        overrides = tiny_overrides(model_folder, tmp_path / "run", *common, "flow.max_staleness=0", *settings)
        return run_recipe(load_recipe("quickstart", overrides), in_process=True)

    return run


def test_a_batch_that_crashes_the_learner_and_a_reward_that_hangs_are_set_aside(train, tmp_path, monkeypatch):
    step, score = Learner.step, judge.Judge.judge

    def deadly(self, groups, lr):
        if any(group.id == 1 for group in groups):
            raise Lost("the learner died")
        return step(self, groups, lr)

    async def hangs(self, work, *rest):
        await (asyncio.sleep(999) if work.lease.ticket == 2 else score(self, work, *rest))

    monkeypatch.setattr(Learner, "step", deadly)
    monkeypatch.setattr(judge.Judge, "judge", hangs)
    summary = train("run.steps=2", "flow={groups_per_step: 1, lease_s: 5, attempts: 1}")
    assert [(each["from"], each["to"]) for each in summary["rollbacks"]] == [(1, None)] * 3
    assert {row["group"]: row["reason"] for row in lines(tmp_path / "run/dropped.jsonl")} == {
        1: "the learner died each time that it had the batch",
        2: "no result came within flow.lease_s = 5 s",
    }
    assert audit(tmp_path / "run") == {"trained": 2, "dropped": 2, "open": 0}


def test_a_rollback_ends_with_the_weights_of_a_run_that_was_left_alone(train, tmp_path, monkeypatch):
    settings = ["run.deterministic=true", "run.checkpoint_every=2", "flow.groups_per_step=2"]
    train(*settings, f"run.dir={tmp_path}/alone")
    step, calls = Learner.step, itertools.count(1)

    def fails_once(self, groups, lr):
        assert next(calls) != 4, "a passing fault"
        return step(self, groups, lr)

    monkeypatch.setattr(Learner, "step", fails_once)
    assert train(*settings)["rollbacks"] == [{"from": 3, "to": 2, "cause": "a role failed"}]
    ours, theirs = (StoredRun(str(tmp_path / name)).checkpoints()[-1] for name in ("run", "alone"))
    assert ours.read("tensors-00000.safetensors") == theirs.read("tensors-00000.safetensors")


def test_a_generator_whose_engine_fails_is_replaced_and_its_problems_are_reissued(
    train, tmp_path, monkeypatch
):
    compute, failed = SlotModel.compute, []

    def fails_once(self, spans):
        is_sampling = len(spans) > 1  # The probe has one span.
        if is_sampling and not failed and (tmp_path / "run/trees").exists():
            failed.append(True)
            raise ZeroDivisionError
        return compute(self, spans)

    monkeypatch.setattr(SlotModel, "compute", fails_once)
    assert (train()["rollbacks"], failed) == ([], [True])
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["flow/reissued"] > 0
    assert audit(tmp_path / "run") == {"trained": 16, "dropped": 0, "open": 0}


def test_an_update_that_has_not_taken_effect_stops_the_run(train, monkeypatch):
    load, loads = SlotModel.load, []
    monkeypatch.setattr(
        SlotModel, "load", lambda self, weights: loads or (load(self, weights), loads.append(1))
    )
    with pytest.raises(RunError, match="Weights 1 have not taken effect"):
        train()


def test_a_sampler_gap_that_the_probe_misses_stops_the_run_at_step_one(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_engine, "sample", lambda logits, *rest: sample(1.05 * logits, *rest))
    with pytest.raises(RunError, match=r"At step 1, .* by 0\.0\d+ a token, and the limit is 0\.01\."):
        train("run.steps=1")
    assert not StoredRun(str(tmp_path / "run")).checkpoints()
    assert train("run.steps=1", "learner.max_first_gap=0.1")["status"] == "finished"


def test_several_learners_are_refused(train):
    with pytest.raises(InputError, match=r"learner\.workers=1"):
        train("learner.workers=2")


def test_a_fork_keeps_adams_moments_unless_it_rescales_the_gradient(train, tmp_path):
    """With the moments of another scale, a fork would train at a wrong rate for hundreds of steps."""
    train("run.steps=1")
    for name, change, updates in [("same", "learner.lr=0.01", 1), ("rescaled", "scale_advantage=false", 0)]:
        train("run.steps=1", f"run.fork={tmp_path}/run", f"run.dir={tmp_path}/{name}", change)
        state = dict(StoredRun(str(tmp_path / name)).checkpoints()[0].tensors())
        assert state["updates"] == updates
        assert any(value.any() for key, value in state.items() if key.startswith("exp_avg")) == bool(updates)


def test_training_goes_on_while_a_checkpoint_is_written_which_holds_the_weights_of_its_own_step(
    train, tmp_path, monkeypatch
):
    step, write, weights, is_ahead = Learner.step, publisher.write_share, [], threading.Event()

    def recording(self, groups, lr):
        result = step(self, groups, lr)
        weights.append({name: value.clone() for name, value in self.weights()})
        if len(weights) == 4:
            assert not StoredRun(str(tmp_path / "run")).checkpoints()
            is_ahead.set()
        return result

    monkeypatch.setattr(Learner, "step", recording)
    monkeypatch.setattr(publisher, "write_share", lambda *given: is_ahead.wait(60) and write(*given))
    train("run.checkpoint_every=2", "flow.groups_per_step=1")
    checkpoints = StoredRun(str(tmp_path / "run")).checkpoints()
    torch.testing.assert_close([dict(each.weights()) for each in checkpoints], weights[1::2], rtol=0, atol=0)


@pytest.mark.parametrize("work", ["send_share", "write_share"])
def test_an_error_in_the_background_ends_the_run_and_leaves_the_last_checkpoint(
    train, tmp_path, monkeypatch, work
):
    real = getattr(publisher, work)

    def full_at_step_two(place, step, *rest):
        if step == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(place, step, *rest)

    monkeypatch.setattr(publisher, work, full_at_step_two)
    with pytest.raises(RunError, match="The disk is full"):
        train("run.checkpoint_every=1", "flow.groups_per_step=1")
    assert [each.step for each in StoredRun(str(tmp_path / "run")).checkpoints()] == [1]
