import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from raypipe.util import cores
from raypipe.util.cores import CoreShare, _seconds_of_others
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def own_threads(monkeypatch):
    monkeypatch.setattr(cores, "_LOOK_EVERY_S", 0)
    monkeypatch.setattr(cores, "_seconds_of_others", lambda _: 0)  # Other tests run beside this one.
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def test_a_model_has_all_the_cores_only_while_no_other_process_computes(tmp_path):
    model, other, ids = tiny_model(), CoreShare(tmp_path, "other", 4), torch.tensor([[3, 4, 5]])
    CoreShare(tmp_path, "mine", 4).follow(model)
    loss = model(ids).logits.sum()
    assert torch.get_num_threads() == 4
    with other.held():
        torch.set_num_threads(4)
        loss.backward()
        assert torch.get_num_threads() == 2
    model(ids)
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize(("machine", "others", "expected"), [(4, 1, 3), (4, 9, 1), (64, 9, 4)])
def test_it_leaves_cores_to_other_programs_while_they_are_busy(
    machine, others, expected, tmp_path, monkeypatch
):
    def threads_beside(count):
        spent.update(clock=spent["clock"] + 10, others=spent["others"] + 10 * count)
        with share.held():
            return torch.get_num_threads()

    spent = {"clock": 0, "others": 0}
    monkeypatch.setattr(cores, "time", SimpleNamespace(time=time.time, monotonic=lambda: spent["clock"]))
    monkeypatch.setattr(cores, "_seconds_of_others", lambda _: spent["others"])
    monkeypatch.setattr(cores.os, "cpu_count", lambda: machine)
    share = CoreShare(tmp_path, "mine", 4)
    assert [threads_beside(count) for count in (0.3, others, 0.3)] == [4, expected, 4]


def test_the_runs_own_work_is_not_that_of_other_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "cpu_times", lambda: SimpleNamespace(user=70, nice=10, system=20))
    work = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", work], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as own:
        own.stdout.readline()
        (tmp_path / "learner").write_text(str(own.pid))
        (tmp_path / "half written").touch()
        assert _seconds_of_others(tmp_path) == pytest.approx(99.7, abs=0.1)
        own.communicate(b"\n")
    assert _seconds_of_others(tmp_path) == 100
