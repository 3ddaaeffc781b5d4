import pytest
import torch

from raypipe.config.loading import load_recipe
from raypipe.launch import nvidia
from raypipe.launch.layout import check_installed, lay_out
from raypipe.util.errors import InputError


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describe a machine by its driver's CUDA, its torch's CUDA and its vLLM's metadata."""

    def describe(driver, torch_cuda, vllm="Version: 0.32.0+cpu"):
        monkeypatch.setattr(nvidia, "driver_cuda", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        (tmp_path / "vllm-0.32.0.dist-info").mkdir()
        (tmp_path / "vllm-0.32.0.dist-info/METADATA").write_text(f"Name: vllm\n{vllm}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return describe


def test_a_run_on_a_driver_that_is_too_old_for_torch_is_refused_with_the_one_to_install(machine):
    machine((12, 8), "13.0")
    with pytest.raises(InputError, match=r"torch is built for CUDA 13.*CUDA 12\.8\. Install driver 580"):
        check_installed(lay_out(load_recipe("lora"), {"GPU": 1}, can_grow=False))
    check_installed(lay_out(load_recipe("quickstart", ["model.device=cpu"]), {"GPU": 1}, can_grow=False))


@pytest.mark.parametrize(
    "vllm", ["Version: 0.32.0+cu130", "Version: 0.32.0\nRequires-Dist: nvidia-cutlass-dsl[cu13]==4.4"]
)
def test_vllms_own_cuda_counts(machine, vllm):
    machine((12, 8), "12.8", vllm)
    with pytest.raises(InputError, match="vLLM is built for CUDA 13"):
        nvidia.check_driver()


@pytest.mark.parametrize(("driver", "built"), [((13, 0), "13.0"), ((12, 4), "12.9"), ((13, 1), "12.8")])
def test_a_driver_runs_any_minor_version_of_its_cuda_and_earlier_ones(machine, driver, built):
    machine(driver, built, 'Version: 0.32.0\nRequires-Dist: nvidia-decode-cu13; extra == "video"')
    assert nvidia.check_driver() == f"the driver runs up to CUDA {driver[0]}.{driver[1]}"
