"""What a driver has started ends with it, and nothing else does."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.processes import is_alive
from tests.waiting import eventually

# Each driver prints the id of a process that has left both its parent and its session, and then waits.
ORPHAN = """
import subprocess, sys
def orphan():
    command = "sleep 300 >/dev/null 2>&1 & echo $!"
    return subprocess.check_output(command, shell=True, start_new_session=True, text=True).strip()
"""
ALONE = """
from raypipe.util.reaper import Reaper
reaper = Reaper()
with reaper.marking():
    ours = orphan()
    subprocess.Popen(["sh", "-c", "env -i sleep 300; true"], start_new_session=True)
print(ours, orphan(), flush=True)
sys.stdin.readline()
with reaper.reaping():
    pass
"""
ON_RAY = """
from actors.runtime.cluster import connect
with connect():
    import ray
    busy = ray.remote(num_cpus=0)(lambda: sum(range(10**13))).remote()  # It never releases the GIL.
    print(ray.get(ray.remote(orphan).remote()), orphan(), flush=True)
    sys.stdin.readline()
"""


@pytest.mark.parametrize("ending", ["normally", "killed", "killed with its group"])
@pytest.mark.parametrize(
    "script", [ALONE, pytest.param(ON_RAY, marks=pytest.mark.slow)], ids=["alone", "on ray"]
)
def test_a_driver_leaves_no_process_and_spares_those_that_its_ray_did_not_start(script, ending, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = []
    with psutil.Popen([sys.executable, "-c", ORPHAN + script], start_new_session=True, **pipes) as driver:
        try:
            started += [psutil.Process(int(pid)) for pid in driver.stdout.readline().split()]
            bystander = started[1]
            started += driver.children(recursive=True)
            assert len(started) >= 4
            if ending == "normally":
                print(file=driver.stdin, flush=True)
                assert driver.wait(120) == 0
            else:
                (os.kill if ending == "killed" else os.killpg)(driver.pid, signal.SIGKILL)
                eventually(lambda: sum(map(is_alive, started)) <= 1, "its processes to end", 20)
            assert list(filter(is_alive, started)) == [bystander]
        finally:
            for process in (driver, *started):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
