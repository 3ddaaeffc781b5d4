import json
import os
import shutil
import time

import pytest
from typer.testing import CliRunner

from jobs.cli import app
from raypipe.config.loading import load_recipe
from raypipe.store import claim
from raypipe.store.claim import Claim
from raypipe.store.directory import RunDirectory
from raypipe.util.storage import Folder
from tests.command import refusal_of, result_of
from tests.s3 import SECRET, s3_folder


def write_run(location, **summary):
    directory = RunDirectory(str(location))
    directory.write_config(load_recipe("quickstart", ["run.steps=9"]))
    directory.write_summary({"format": 1, "job": "train", "status": "running", "steps": 4} | summary)
    return directory.folder


def statuses(*arguments):
    return {run["name"]: run["status"] for run in result_of("runs", *arguments)["runs"]}


def test_a_run_is_running_only_while_a_process_holds_it(tmp_path):
    with Claim(write_run(tmp_path / "a")), Claim(Folder(str(tmp_path / "starting"))):
        assert statuses(tmp_path) == {"a": "running", "starting": "running"}
    assert statuses(tmp_path) == {"a": "stopped", "starting": "unreadable"}
    with Claim(Folder(str(tmp_path / "a"))):  # The listing has left no lock behind.
        assert list(statuses(tmp_path / "a").values()) == ["running"]


def test_the_table_has_the_newest_first_with_its_last_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert statuses() == {}
    tests = [{"step": 0, "f1": 0.1}, {"step": 9, "em": 0.5, "f1": 0.625}]
    write_run("runs/a", status="finished", steps=9, eval=tests, validation=[{"step": 9, "f1": 1}])
    write_run("runs/b", status="failed", error="The disk\nis \x1b[2J full.")
    write_run("runs/c", status="interrupted", validation=[{"step": 2, "em": 0.5}])
    write_run("runs/d", job="eval")
    for name, seconds in {"a": 200_000, "b": 150, "c": 7300, "d": 4000}.items():
        os.utime(f"runs/{name}/summary.json", (time.time() - seconds,) * 2)
    assert CliRunner().invoke(app, ["runs"]).stdout.splitlines() == [
        "RUN       STATUS    STEPS  METRIC                         AGE",
        "b         failed    4/9    -                              2 min",
        "d (eval)  unknown   4      -                              1 h",
        "c         stopped   4/9    validation/em 0.500 at step 2  2 h",
        "a         finished  9/9    test/f1 0.625 at step 9        2 d",
        "",
        "b: The disk is  [2J full.",
    ]
    assert "is not a folder" in refusal_of("runs", "nowhere")
    assert "is not a folder" in refusal_of("runs", "runs/a/summary.json")


def test_failed_questions_are_shown_and_a_lone_test_score_gives_way_to_validation(tmp_path):
    validation = [{"step": 0, "em": 0.2}, {"step": 4, "em": 0.5, "n": 150, "failed": 50}]
    write_run(tmp_path, eval=[{"step": 0, "em": 0.1}], validation=validation)
    assert (
        "validation/em 0.500 at step 4 (150 of 200)"
        in CliRunner().invoke(app, ["runs", str(tmp_path)]).stdout
    )
    assert result_of("runs", tmp_path)["runs"][0]["metric"].items() >= {"n": 150, "failed": 50}.items()


def test_damaged_and_foreign_folders_hide_no_run(tmp_path):
    write_run(tmp_path / "good", status="finished")
    summaries = {"cut": '{"format": 1, "jo', "foreign": '{"accuracy": 1}', "newer": '{"format": 99}'}
    summaries["odd"] = json.dumps({"format": 1, "job": "train", "steps": []})
    for name, text in summaries.items():
        Folder(str(tmp_path / name)).write("summary.json", text.encode())
    shutil.copytree(tmp_path / "good", tmp_path / "no recipe", ignore=shutil.ignore_patterns("*.yaml"))
    (tmp_path / "photos").mkdir()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "loop").symlink_to("loop")
    runs = {run["name"]: run for run in result_of("runs", tmp_path)["runs"] if run["name"] != "loop"}
    expected = dict.fromkeys(summaries, "unreadable") | {"good": "finished", "no recipe": "finished"}
    assert {name: run["status"] for name, run in runs.items()} == expected
    assert [name for name, run in runs.items() if not run["error"]] == ["good"]
    assert "config.yaml" in runs["no recipe"]["error"]


@pytest.mark.slow
def test_in_a_bucket_the_heartbeat_tells_and_the_password_is_not_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_S", 0.1)
    with s3_folder(tmp_path) as uri:
        live, killed = (write_run((Folder(uri) / name).location) for name in ("a live one", "killed"))
        with Claim(live):
            assert statuses(uri) == {"a live one": "running", "killed": "stopped"}
        killed.write(claim.CLAIM, b'{"pid": 1}')
        assert statuses(uri) == {"a live one": "stopped", "killed": "running"}
        monkeypatch.setattr(claim, "_SILENT_S", 0)
        assert statuses(uri)["killed"] == "stopped"
        assert SECRET not in json.dumps(result_of("runs", uri))
