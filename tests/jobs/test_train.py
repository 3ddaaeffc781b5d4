"""`raypipe train`, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.jobs.faults import plant
from tests.jobs.local_run import LocalRun
from tests.tiny_folder import save_tiny_model

NAMES_ITS_IMPORTS = """
import atexit, sys
atexit.register(lambda: print("imported:", *sorted({"ray", "torch"} & sys.modules.keys())))
from jobs.cli import app
app()
"""


def quick(arguments, folder):
    command = [sys.executable, "-c", NAMES_ITS_IMPORTS, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def test_help_imports_nothing_heavy(tmp_path):
    result = quick(["train", "--help"], tmp_path)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "imported:")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.stpes=2", "Did you mean run.steps?"),
        ("data.test=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("data.train=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("data.corpus=empty.jsonl", "empty.jsonl is empty"),
        ("data.test=empty.jsonl", "empty.jsonl is empty"),
        ("model.name=nobody/nothing", "The model nobody/nothing is not a folder"),
        ("run.dir=.", "run.dir . is not empty"),
    ],
)
def test_bad_input_is_reported_before_ray_is_even_imported(tmp_path, override, message):
    (tmp_path / "empty.jsonl").touch()
    result = quick(["train", "quickstart", override], tmp_path)
    assert (result.returncode, result.stdout) == (2, "imported:\n")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["empty.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [lambda pid: os.kill(pid, signal.SIGTERM), lambda pid: os.killpg(pid, signal.SIGINT)],
    ids=["sigterm", "ctrl-c"],
)
def test_a_run_that_is_interrupted_while_it_starts_leaves_no_process(model_folder, tmp_path, stop):
    run = LocalRun(model_folder, tmp_path, "run.steps=9999", "warm_start=null", "eval.splits=[]")
    run.wait_for(lambda: len(run.seen) > 10 or run.process.poll() is not None)
    stop(run.process.pid)
    assert run.end() == (130, "interrupted", "KILLED")
    assert "Traceback" not in run.stderr


CRASH = """
def broken(*arguments, **options):
    raise ZeroDivisionError("a deliberate fault")
module.{method} = broken
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "method"),
    [
        ("raypipe.engines.torch_engine", "TorchEngine._step"),
        ("raypipe.tasks.answers.rewards", "AnswerReward.score"),
        ("raypipe.services.retrieval.bm25", "Bm25Ranker.load"),
    ],
    ids=["generator", "judge", "retriever"],
)
def test_a_role_that_always_raises_fails_the_run_with_its_cause(model_folder, tmp_path, module, method):
    plant(tmp_path, {module: CRASH.format(method=method)})
    run = LocalRun(model_folder, tmp_path, "warm_start=null", "eval.splits=[]", PYTHONPATH=str(tmp_path))
    assert run.end() == (1, "failed", "FAILED")
    assert "ZeroDivisionError: a deliberate fault" in run.stderr
    assert "a deliberate fault" in run.summary["error"]
    assert "in broken" in (run.dir / "run.log").read_text()


FROZEN = """
load, loads = module.SlotModel.load, []
module.SlotModel.load = lambda self, weights: loads or (load(self, weights), loads.append(1))
"""


@pytest.mark.slow
def test_an_update_that_has_not_taken_effect_stops_the_run(model_folder, tmp_path):
    plant(tmp_path, {"raypipe.engines.slot_model": FROZEN})
    settings = ["warm_start=null", "eval.splits=[]", "loss.entropy=0.1", "flow.max_staleness=0"]
    run = LocalRun(model_folder, tmp_path, *settings, PYTHONPATH=str(tmp_path))
    assert run.end() == (1, "failed", "FAILED")
    assert "Weights 1 have not taken effect" in run.stderr
    assert run.summary["steps"] <= 1


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "settings",
    [
        ["learner.zero=1"],
        ["learner.zero=2", "learner.offload=optimizer", "learner.attention=sdpa", "llm_judge.model={model}"],
        ["learner.zero=3", "learner.recompute=true", "model.lora.rank=8", "learner.lr=0.01"],
    ],
    ids=["flex", "offload and a judge", "lora"],
)
def test_training_on_a_gpu_keeps_the_sampler_at_the_learners_weights(tmp_path, settings):
    model = save_tiny_model(tmp_path / "model", hidden_size=128, head_dim=32, initializer_range=0.1)
    common = ["model.device=cuda", "model.precision=bf16", "generator.engine=torch", "warm_start=null"]
    common += ["flow.max_staleness=0", "eval.limit=4", "loss.kl=0.01", "loss.entropy=0.1"]
    run = LocalRun(model, tmp_path, *common, *(each.format(model=model) for each in settings))
    assert run.end() == (0, "finished", "FINISHED"), run.stderr
    steps = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()][1:]
    gaps = [step["learner/sampler_gap"] for step in steps]
    print(f"Gaps: {gaps}; KL: {steps[-1]['learner/kl']}")
    assert max(gaps) < 0.05 < steps[-1]["learner/kl"]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("settings", "most_gap"),
    [
        pytest.param(
            ["learner.workers=2", "learner.zero=3", "learner.recompute=true"], 1e-3, marks=pytest.mark.launch
        ),
        pytest.param(
            ["model.lora.rank=8", "model.precision=bf16", "learner.lr=0.01"], 0.05, marks=pytest.mark.slow
        ),
    ],
    ids=["tied embeddings from zero 3", "lora"],
)
def test_training_through_vllm_keeps_the_sampler_at_the_learners_weights(tmp_path, settings, most_gap):
    model = save_tiny_model(tmp_path / "model", hidden_size=128, head_dim=32, initializer_range=0.1)
    common = [
        "generator.engine=vllm",
        "flow.max_staleness=0",
        "warm_start=null",
        "eval.limit=4",
        "loss.kl=0.01",
    ]
    run = LocalRun(model, tmp_path, *common, "loss.entropy=0.1", "run.timeout_s=600", *settings)
    assert run.end() == (0, "finished", "FINISHED"), run.stderr
    assert "the vllm engine" in run.stderr
    steps = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()][1:]
    gaps = [step["learner/sampler_gap"] for step in steps]
    print(f"Gaps: {gaps}; KL: {steps[-1]['learner/kl']}")
    assert len(gaps) == 4
    assert max(gaps) < min(most_gap, 2 * gaps[0] + 1e-5)
    assert steps[-1]["learner/kl"] > most_gap  # So the weights did move.
    assert run.listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
