"""A job that is killed outright on a store that has no folders, and then given the same command."""

import json
from contextlib import suppress

import psutil
import pytest

from tests.audit import audit
from tests.gcs import gcs_bucket
from tests.jobs.faults import plant
from tests.jobs.local_run import LocalRun
from tests.jobs.test_kill import HOLD, SETTINGS


@pytest.mark.slow
def test_a_run_that_is_killed_on_google_cloud_storage_goes_on_from_its_checkpoint(model_folder, tmp_path):
    def has_recorded_step_3():
        summary = bucket.file("run/summary.json")
        has_saved = bucket.file("run/checkpoints/step-000002/manifest.json").exists()
        return has_saved and (tmp_path / "held").exists() and json.loads(summary.read_text())["steps"] == 3

    plant(tmp_path, {"raypipe.util.storage": HOLD.format(folder=str(tmp_path))})
    with gcs_bucket(tmp_path) as bucket:
        settings = [*SETTINGS, f"run.dir={bucket.uri('run')}", "run.keep_checkpoints=1"]
        killed = LocalRun(model_folder, tmp_path, *settings, PYTHONPATH=str(tmp_path))
        killed.wait_for(lambda: has_recorded_step_3() or killed.process.poll() is not None)
        assert killed.process.poll() is None, killed.process.stderr.read()
        for process in (psutil.Process(killed.process.pid), *killed.seen):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        killed.process.communicate(timeout=60)
        before = bucket.objects()

        resumed = LocalRun(model_folder, tmp_path, *settings)
        said = resumed.process.communicate(timeout=400)[1]
        assert resumed.process.returncode == 0, said
        after = bucket.objects()

    assert "Going on from the checkpoint of step 2" in said
    kept = ["run/trees/step-000001.parquet", "run/trees/step-000002.parquet", "run/eval/test-000000.jsonl"]
    assert [after[name] for name in kept] == [before[name] for name in kept]
    assert {name.split("/")[2] for name in after if "/checkpoints/" in name} == {"step-000004"}
    assert not any(name.endswith("/") for name in after)
    for name, content in after.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    summary = json.loads(after["run/summary.json"])
    assert [(each["from"], each["to"]) for each in summary["rollbacks"]] == [(3, 2)]
    assert audit(tmp_path / "run") == {"trained": 16, "dropped": 0, "open": 0}
