"""One run that is left alone, and the same run when it is stopped in every way."""

import json
import os
import re
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient

from raypipe.store.stored import StoredRun
from tests.audit import audit, lines
from tests.jobs.faults import plant
from tests.jobs.local_run import LocalRun
from tests.mlflow_server import mlflow_server
from tests.waiting import free_port

pytestmark = pytest.mark.slow

SETTINGS = [
    *("run.deterministic=true", "flow.max_staleness=0", "flow.groups_per_step=2", "run.steps=14"),
    *("run.checkpoint_every=3", "run.keep_checkpoints=1", "eval.every=2", "eval.limit=2"),
    *("warm_start.epochs=2", "expansion.branches=1", "loss.kl=0.01", "loss.entropy=0.1"),
    *("env.max_action_tokens=16", "env.max_turns=1", "expansion.trees=1"),
]
# The learner waits in the step that it is told to.
HOLDS = """
import pathlib, time
step, folder = module.Learner.step, pathlib.Path({folder!r})
def held(self, groups, lr):
    while (folder / ("hold %02d" % groups[0].step)).exists():
        (folder / "held").touch()
        time.sleep(0.05)
    return step(self, groups, lr)
module.Learner.step = held
"""
# The learner dies in its first save of step 6, and finds the disk full in its second.
FAULTS = """
import errno, os, pathlib
write, folder = module.Folder.write, pathlib.Path({folder!r})
def faulty(self, name, content):
    if self.location.endswith("step-000006") and name == "state.json" and not (folder / "filled").exists():
        if (folder / "died").exists():
            (folder / "filled").touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        (folder / "died").touch()
        os.kill(os.getpid(), 9)
    write(self, name, content)
module.Folder.write = faulty
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    demonstrations = tmp_path_factory.mktemp("demonstrations") / "short.jsonl"
    demonstrations.write_text('{"question": "q", "searches": [], "answer": "a"}')
    return [*SETTINGS, f"warm_start.file={demonstrations}"]


@pytest.fixture(scope="module")
def alone(model_folder, tmp_path_factory, settings):
    folder = tmp_path_factory.mktemp("alone")
    # The suite's own switches are removed, so that the run must set them itself.
    switches = ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED", "GLOO_SOCKET_IFNAME"]
    switches += ["MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "PYTEST_CURRENT_TEST", "CI"]
    wrapper = ["env", *(f"--unset={name}" for name in switches)]
    if shutil.which("strace"):
        wrapper += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", str(folder / "calls")]
    run = LocalRun(model_folder, folder, "--json", *settings, wrapper=wrapper)
    assert run.end() == (0, "finished", "FINISHED"), run.stderr
    return run


def test_a_local_run_prints_only_its_result(alone):
    assert json.loads(alone.stdout) == alone.summary
    assert "step 14/14" in alone.stderr
    assert "Ray dashboard: http://127.0.0.1:" in alone.stderr
    assert "pid=" not in alone.stderr
    assert "pid=" in (alone.dir / "run.log").read_text()
    steps = lines(alone.dir / "metrics.jsonl")[1:]
    assert {(step["flow/staleness_max"], step["learner/sampler_gap"] < 1e-4) for step in steps} == {(0, True)}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_stays_on_loopback(alone):
    calls = re.findall(r'connect\(.*AF_INET.*?"([^"]+)"', (alone.dir.parent / "calls").read_text())
    assert calls
    assert alone.listening
    assert {*calls, *alone.listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def story(model_folder, tmp_path_factory, settings):
    folder, port, seen = tmp_path_factory.mktemp("resumed"), free_port(), SimpleNamespace()
    patches = {"raypipe.util.storage": FAULTS, "raypipe.learning.learner": HOLDS}
    plant(folder, {module: patch.format(folder=str(folder)) for module, patch in patches.items()})

    def launch():
        uri = f"tracking.uri=http://127.0.0.1:{port}"
        return LocalRun(
            model_folder, folder, *settings, uri, PYTHONPATH=str(folder), MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"
        )

    def held_at(step):
        (folder / "held").unlink(missing_ok=True)
        (folder / f"hold {step:02d}").touch()
        run = launch()
        run.wait_for(lambda: (folder / "held").exists() or run.process.poll() is not None)
        assert run.process.poll() is None, run.process.stderr.read()
        return run

    def saved():
        return sorted(int(path.name[5:]) for path in (folder / "run/checkpoints").iterdir())

    with mlflow_server(folder, port):
        seen.full = launch()
        seen.full_end, seen.saved_when_full = seen.full.end(), saved()

        killed = held_at(8)
        seen.second = launch().process.communicate(timeout=120)[1]
        for process in (psutil.Process(killed.process.pid), *killed.seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        killed.process.communicate(timeout=60)
        (folder / "hold 08").unlink()

        seen.stopped = held_at(11)
        os.killpg(seen.stopped.process.pid, signal.SIGTERM)
        next(line for line in seen.stopped.process.stderr if "Saving a checkpoint" in line)
        (folder / "hold 11").unlink()
        seen.stopped_end, seen.saved_when_stopped = seen.stopped.end(), saved()

        seen.last = held_at(13)
    (folder / "hold 13").unlink()
    seen.last_end = seen.last.end(is_tracked=False)
    with mlflow_server(folder, port):
        assert launch().process.wait(120) == 0
        seen.dir = folder / "run"
        yield seen


def test_a_death_in_a_save_and_then_a_full_disk_leave_the_last_good_checkpoint(story):
    """Step 0 is kept as the reference model."""
    assert (story.full_end, story.saved_when_full) == ((1, "failed", "FAILED"), [0, 3])
    assert "Going on from the checkpoint of step 3" in story.full.stderr
    assert "The disk is full" in story.full.stderr


def test_a_second_process_is_refused_and_sigterm_saves_and_leaves(story):
    """Step 3 is kept as the last before a warning: this model's rewards never differ."""
    assert "is in use by process" in story.second
    assert (story.stopped_end, story.saved_when_stopped) == ((130, "interrupted", "KILLED"), [0, 3, 11])
    assert "Traceback" not in story.stopped.stderr


def test_it_ends_with_the_same_weights_bit_for_bit_and_the_same_records(story, alone):
    ours, theirs = StoredRun(str(story.dir)), StoredRun(str(alone.dir))
    weights = [
        [run.checkpoints()[place].read("tensors-00000.safetensors") for place in (0, -1)]
        for run in (ours, theirs)
    ]
    assert weights[0] == weights[1]
    assert ours.metrics()[14]["learner/kl"] == theirs.metrics()[14]["learner/kl"] > 0
    assert ours.summary["eval"] == theirs.summary["eval"]
    assert [each["step"] for each in ours.summary["eval"]] == list(range(0, 15, 2))


def test_training_outlasts_mlflow_and_the_same_command_fills_it_in_with_no_step_twice(story):
    assert (story.last_end, story.last.summary["mlflow"]["is_behind"]) == ((0, "finished"), True)
    assert "fill them in" in story.last.stdout
    assert audit(story.dir) == {"trained": 28, "dropped": 0, "open": 0}
    client = MlflowClient(story.last.summary["mlflow"]["uri"])
    (run,) = client.search_runs([client.get_experiment_by_name("raypipe").experiment_id])
    assert (run.info.status, "error" in run.data.tags) == ("FINISHED", False)
    assert sorted(each.step for each in client.get_metric_history(run.info.run_id, "test/em")) == list(
        range(0, 15, 2)
    )


KILLER = """
import os
step = module.Learner.step
def deadly(self, groups, lr):
    return os.kill(os.getpid(), 9) if any(group.id == 1 for group in groups) else step(self, groups, lr)
module.Learner.step = deadly
"""
HUNG = """
import asyncio
judge = module.Judge.judge
async def hangs(self, work, stream, timing, budget):
    await (asyncio.sleep(999) if work.lease.ticket == 2 else judge(self, work, stream, timing, budget))
module.Judge.judge = hangs
"""


def test_a_batch_that_kills_the_learner_and_a_reward_that_hangs_are_set_aside(model_folder, tmp_path):
    plant(tmp_path, {"raypipe.learning.learner": KILLER, "actors.workers.judge": HUNG})
    settings = ["warm_start=null", "eval.splits=[]", "env.max_action_tokens=4", "run.steps=2"]
    settings += ["flow={groups_per_step: 1, max_staleness: 0, lease_s: 10, attempts: 1}"]
    run = LocalRun(model_folder, tmp_path, *settings, PYTHONPATH=str(tmp_path))
    assert run.end() == (0, "finished", "FINISHED"), run.stderr
    assert {row["group"]: row["reason"] for row in lines(run.dir / "dropped.jsonl")} == {
        1: "the learner died each time that it had the batch",
        2: "no result came within flow.lease_s = 10 s",
    }
    assert audit(run.dir) == {"trained": 2, "dropped": 2, "open": 0}
