"""A job that is killed outright, and then given the same command."""

import json

import pytest

from tests.audit import audit
from tests.jobs.faults import plant
from tests.jobs.local_run import LocalRun
from tests.processes import is_alive
from tests.waiting import eventually

SETTINGS = [
    "warm_start=null",
    "eval.limit=2",
    "env.max_action_tokens=4",
    "loss.entropy=0.1",
    "run.checkpoint_every=2",
]
# The learner waits before it writes the trees of step 4, until the test has killed it.
HOLD = """
import pathlib, time
write, folder = module.Folder.write, pathlib.Path({folder!r})
def held(self, name, content):
    if name == "trees/step-000004.parquet" and not (folder / "held").exists():
        (folder / "held").touch()
        time.sleep(999)
    write(self, name, content)
module.Folder.write = held
"""


@pytest.mark.launch
def test_a_killed_run_goes_on_from_its_checkpoint_and_trains_each_problem_once(model_folder, tmp_path):
    def has_recorded_step_3():
        has_saved = (killed.dir / "checkpoints/step-000002/manifest.json").exists()
        is_held = has_saved and (tmp_path / "held").exists()
        return is_held and json.loads((killed.dir / "summary.json").read_text())["steps"] == 3

    plant(tmp_path, {"raypipe.util.storage": HOLD.format(folder=str(tmp_path))})
    killed = LocalRun(model_folder, tmp_path, *SETTINGS, PYTHONPATH=str(tmp_path))
    killed.wait_for(lambda: has_recorded_step_3() or killed.process.poll() is not None)
    assert killed.process.poll() is None, killed.process.stderr.read()
    killed.process.kill()
    eventually(lambda: not any(map(is_alive, killed.seen)), "the killed driver's processes to end", 20)
    killed.process.communicate(timeout=60)

    resumed = LocalRun(model_folder, tmp_path, *SETTINGS)
    assert resumed.end() == (0, "finished", "FINISHED"), resumed.stderr
    assert [(each["from"], each["to"]) for each in resumed.summary["rollbacks"]] == [(3, 2)]
    assert audit(resumed.dir) == {"trained": 16, "dropped": 0, "open": 0}
    assert resumed.listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
