import pytest
import torch

from raypipe.util import cores
from raypipe.util.cores import CoreShare
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def own_threads(monkeypatch):
    monkeypatch.setattr(cores, "_LOOK_EVERY_S", 0)
    monkeypatch.setattr(cores, "_runnable_threads", lambda: 0)  # Other tests run beside this one.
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
        monkeypatch.setattr(cores, "_runnable_threads", lambda: torch.get_num_threads() + count)
        for _ in range(100):
            with share.held():
                pass
        return torch.get_num_threads()

    monkeypatch.setattr(cores.os, "cpu_count", lambda: machine)
    share = CoreShare(tmp_path, "mine", 4)
    assert [threads_beside(count) for count in (0, others, 0)] == [4, expected, 4]
