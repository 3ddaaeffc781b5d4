"""`raypipe train`, run as a user runs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from mlflow import MlflowClient

from tests.jobs.faults import plant
from tests.tiny_folder import save_tiny_model
from tests.tiny_run import tiny_overrides

RAYPIPE = [sys.executable, "-m", "jobs.cli"]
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


class LocalRun:
    """A run with a Ray of its own, and every process that it was seen to start."""

    def __init__(self, model_folder, folder, *settings, wrapper=(), **environment):
        self.dir = folder / "run"
        self.seen, self.listening = set(), set()
        command = [
            *wrapper,
            *RAYPIPE,
            "train",
            "quickstart",
            *tiny_overrides(model_folder, self.dir, *settings),
        ]
        self.process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell makes its background jobs ignore Ctrl-C, and the suite may be one.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_for(self, done):
        deadline = time.monotonic() + 400
        while not done():
            assert time.monotonic() < deadline
            with suppress(psutil.NoSuchProcess):
                self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
            if self.seen:
                pids = {process.pid for process in self.seen}
                sockets = (
                    each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN
                )
                self.listening.update(each.laddr.ip for each in sockets if each.pid in pids)
            time.sleep(0.5)

    def end(self):
        self.wait_for(lambda: self.process.poll() is not None)
        left = []
        for process in self.seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(" ".join(process.cmdline())[:200])
        assert len(self.seen) > 10
        assert [name for name in left if "resource_tracker" not in name] == []
        self.stdout, self.stderr = self.process.communicate(timeout=60)
        self.summary = json.loads((self.dir / "summary.json").read_text())
        tracked = MlflowClient(self.summary["mlflow"]["uri"]).get_run(self.summary["mlflow"]["run_id"])
        return self.process.returncode, self.summary["status"], tracked.info.status


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_stays_on_loopback_and_prints_only_its_result(model_folder, tmp_path):
    # The suite's own switches are removed, so that the run must set them itself.
    switches = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "GLOO_SOCKET_IFNAME"]
    switches += ["MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "PYTEST_CURRENT_TEST", "CI"]
    wrapper = ["env", *(f"--unset={name}" for name in switches)]
    wrapper += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", str(tmp_path / "calls")]
    run = LocalRun(
        model_folder, tmp_path, "--json", "flow.max_staleness=0", "warm_start.epochs=1", wrapper=wrapper
    )
    assert run.end() == (0, "finished", "FINISHED")
    assert json.loads(run.stdout) == run.summary
    assert "step 4/4" in run.stderr
    assert "Ray dashboard: http://127.0.0.1:" in run.stderr
    assert "pid=" not in run.stderr
    assert "pid=" in (run.dir / "run.log").read_text()
    steps = [json.loads(line) for line in (run.dir / "metrics.jsonl").read_text().splitlines()][1:]
    assert [(step["flow/staleness_max"], step["learner/sampler_gap"] < 1e-4) for step in steps] == [
        (0, True)
    ] * 4
    calls = re.findall(r'connect\(.*AF_INET.*?"([^"]+)"', (tmp_path / "calls").read_text())
    assert calls
    assert run.listening
    assert {*calls, *run.listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "stop"),
    [
        ("trees", lambda pid: os.killpg(pid, signal.SIGINT)),
        ("start", lambda pid: os.kill(pid, signal.SIGTERM)),
        ("start", lambda pid: os.killpg(pid, signal.SIGINT)),
    ],
    ids=["ctrl-c", "sigterm while starting", "ctrl-c while starting"],
)
def test_an_interrupted_run_leaves_no_process(model_folder, tmp_path, moment, stop):
    run = LocalRun(model_folder, tmp_path, "run.steps=9999", "warm_start=null", "eval.splits=[]")
    reached = {"trees": (run.dir / "trees").exists, "start": lambda: len(run.seen) > 10}[moment]
    run.wait_for(lambda: reached() or run.process.poll() is not None)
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
        ("raypipe.engines.slot_model", "SlotModel.compute"),
        ("raypipe.learning.learner", "Learner.step"),
        ("raypipe.rewards.answers", "AnswerReward.score"),
        ("raypipe.retrieval.bm25", "Bm25Ranker.load"),
    ],
    ids=["generator", "learner", "judge", "retriever"],
)
def test_a_crash_in_any_role_fails_the_run_with_its_cause(model_folder, tmp_path, module, method):
    plant(tmp_path, {module: CRASH.format(method=method)})
    run = LocalRun(model_folder, tmp_path, "warm_start=null", "eval.splits=[]", PYTHONPATH=str(tmp_path))
    assert run.end() == (1, "failed", "FAILED")
    assert "ZeroDivisionError: a deliberate fault" in run.stderr
    assert "a deliberate fault" in run.summary["error"]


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
        (["learner.workers=2", "learner.zero=3", "learner.recompute=true"], 1e-3),
        (["model.lora.rank=8", "model.precision=bf16", "learner.lr=0.01"], 0.05),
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
