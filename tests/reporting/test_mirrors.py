import json
import struct
import sys
import threading

import psutil
import pytest
from mlflow import MlflowClient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raypipe.config.loading import load_recipe
from raypipe.config.recipe import TrackingConfig
from raypipe.reporting import mirrors
from raypipe.reporting.labels import Label, label_run
from raypipe.reporting.mirror_tensorboard import TensorBoardWriter
from raypipe.reporting.tracking import Tracker
from raypipe.util.storage import Folder
from tests.audit import lines
from tests.command import refusal_of, result_of
from tests.gcs import gcs_bucket
from tests.json_server import json_server
from tests.tiny_run import tiny_overrides
from tests.waiting import eventually

KEY = "0a1b2c3d4e" * 4
LABEL = Label("run", {"group": "g", "job": "train"}, {})


@pytest.fixture(autouse=True)
def offline_wandb(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "API_KEY": KEY}
    settings |= dict.fromkeys(("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def wandb_records(file):
    """Reads W&B's offline file, which is a LevelDB log: blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) < len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def wandb_launches(folder):
    """Returns each launch's run, rows and exit code."""
    launches = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        records = list(wandb_records(file))
        rows = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
            for each in records
            if each.HasField("history")
        ]
        rows = [{name: value for name, value in row.items() if name[0] != "_"} for row in rows]
        run = next(each.run for each in records if each.HasField("run"))
        launches.append((run, rows, next(each.exit.exit_code for each in records if each.HasField("exit"))))
    return launches


def launch(name, location, *logged, status="finished"):
    (mirror,) = mirrors.make_mirrors(TrackingConfig(mirrors=[name]), Folder(str(location)))
    mirror.start(LABEL, "first")
    for step, metrics in logged:
        mirror.log(step, metrics)
    mirror.end(status)
    mirror.wait()


def test_tensorboard_has_each_step_once_after_a_resume_and_a_late_evaluation(tmp_path):
    launch("tensorboard", tmp_path, (1, {"loss": 0.5}), (2, {"loss": 0.25}), (1, {"test/em": 0.75}))
    launch("tensorboard", tmp_path, (1, {"loss": 0.5, "test/em": 0.75}), (2, {"loss": 9}), (3, {"loss": 2}))
    assert scalars(tmp_path / "tensorboard") == {
        "loss": [(1, 0.5), (2, 0.25), (3, 2)],
        "test/em": [(1, 0.75)],
    }


@pytest.mark.slow
def test_tensorboard_reads_what_was_written_to_a_bucket(tmp_path):
    with gcs_bucket(tmp_path) as bucket:
        for step in (1, 2):
            launch("tensorboard", bucket.uri("run"), (1, {"loss": 1}), (step, {"loss": step}))
        for name, content in bucket.objects().items():
            Folder(str(tmp_path)).write(name, content)
    assert scalars(tmp_path / "run/tensorboard") == {"loss": [(1, 1), (2, 2)]}


def test_wandb_gets_the_metrics_and_the_recipe_but_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-judge1234")
    recipe = load_recipe("quickstart", ["run.name=a-sk-judge1234", "run.dir=s3://me:hunter2pass@bucket/run"])
    (mirror,) = mirrors.make_mirrors(TrackingConfig(mirrors=["wandb"]), Folder(str(tmp_path / "run")))
    mirror.start(label_run(recipe, "train", {}), "abc")
    mirror.log(2, {"loss": 0.5})
    mirror.log(1, {"test/em": 0.25})
    mirror.end("failed")
    mirror.wait()
    ((run, rows, exit_code),) = wandb_launches(tmp_path)
    assert (run.run_id, run.project, run.display_name, exit_code) == ("abc", "raypipe", "a-*** seed 0", 1)
    assert rows == [{"step": 2, "loss": 0.5}, {"step": 1, "test/em": 0.25}]
    assert {each.key: each.value_json for each in run.config.update}["run.dir"] == '"s3://***@bucket/run"'
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [each for each in (KEY, "sk-judge1234", "hunter2pass") if each.encode() in written] == []


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_broken_mirror_costs_one_warning_and_a_later_launch_fills_it_in(tmp_path, monkeypatch, fault):
    is_released, warnings = threading.Event(), []

    def write(*_):
        if fault == "hangs":
            is_released.wait(60)
        raise OSError(f"no room for {KEY}")

    config = TrackingConfig(mirrors=["tensorboard"])
    with monkeypatch.context() as patch, mirrors.mirror_warnings(warnings.append):
        patch.setattr(TensorBoardWriter, "write", write)
        patch.setattr(mirrors, "_PATIENCE_S", 0.2 if fault == "hangs" else 30)
        tracker = Tracker(config, mirrors=(made := mirrors.make_mirrors(config, Folder(str(tmp_path)))))
        tracker.start(LABEL)
        for step in (1, 2):
            tracker.log(step, {"loss": step})
        tracker.end("finished", None)
        is_released.set()
        made[0].wait()
    assert len(MlflowClient(tracker.uri).get_metric_history(tracker.run_id, "loss")) == 2
    (warning,) = warnings
    assert {"raises": "no room for ***", "hangs": "did not finish"}[fault] in warning
    launch("tensorboard", tmp_path, (1, {"loss": 1}), (2, {"loss": 2}))
    assert scalars(tmp_path / "tensorboard") == {"loss": [(1, 1), (2, 2)]}


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 503])
def test_a_wandb_server_that_refuses_or_is_down_costs_one_warning_and_leaves_no_process(
    tmp_path, monkeypatch, status
):
    warnings, before = [], set(psutil.Process().children(recursive=True))
    started = set()

    def reply(_):
        started.update(set(psutil.Process().children(recursive=True)) - before)
        return status, {}, {}

    with json_server(reply) as server, mirrors.mirror_warnings(warnings.append):
        monkeypatch.setenv("WANDB_BASE_URL", server.root)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setattr(mirrors, "_PATIENCE_S", 2)
        (mirror,) = mirrors.make_mirrors(TrackingConfig(mirrors=["wandb"]), Folder(str(tmp_path / "run")))
        mirror.start(LABEL, "abc")
        mirror.log(1, {"loss": 1})
        eventually(lambda: started, "W&B's first request", 60)
        mirror.end("finished")
        mirror.wait()
        eventually(lambda: not any(map(is_alive, list(started))), "W&B's processes to end", 60)
    assert (len(warnings), bool(started), KEY in warnings[0]) == (1, True, False)
    assert json.loads((tmp_path / "run/mirrors/wandb.json").read_text()) == {
        "run_id": "abc",
        "last_steps": {},
    }


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_missing_package_is_named_before_the_run_starts(tmp_path, model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    settings = tiny_overrides(model_folder, tmp_path / "run", "tracking.mirrors=[wandb]")
    assert "pip install 'raypipe[wandb]'" in refusal_of("train", "quickstart", *settings)
    assert not (tmp_path / "run").exists()


def test_mirrors_do_not_change_the_group_of_a_run():
    recipes = (load_recipe("quickstart", each) for each in ([], ["tracking.mirrors=[wandb]"]))
    assert len({label_run(recipe, "train", {}).tags["group"] for recipe in recipes}) == 1


@pytest.mark.slow
def test_mirrors_that_are_added_on_a_resume_get_the_whole_run_and_continue_it(tmp_path, model_folder, no_ray):
    command = ["train", "quickstart", *tiny_overrides(model_folder, tmp_path / "run", "warm_start.epochs=1")]
    result_of(*command, "run.steps=1")
    for steps in (2, 3):
        summary = result_of(*command, f"run.steps={steps}", "tracking.mirrors=[wandb, tensorboard]")
    expected = {
        (name, line["step"]): value
        for line in lines(tmp_path / "run/metrics.jsonl")
        for name, value in line.items()
        if name != "step"
    }
    launches = wandb_launches(tmp_path)
    assert [(run.run_id, code) for run, _, code in launches] == [(summary["mlflow"]["run_id"], 0)] * 2
    rows = [row for _, some, _ in launches for row in some]
    in_wandb = [((name, row["step"]), row[name]) for row in rows for name in row.keys() - {"step"}]
    curves = scalars(tmp_path / "run/tensorboard").items()
    in_tensorboard = [((name, step), value) for name, curve in curves for step, value in curve]
    for points in (in_wandb, in_tensorboard):
        assert (len(points), dict(points)) == (len(expected), pytest.approx(expected))
