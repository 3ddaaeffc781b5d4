import re
import subprocess
import sys

import pytest

from raypipe.commands import capacity, host_memory, plan
from raypipe.config.loading import load_recipe
from raypipe.config.roles import ModelConfig
from raypipe.launch.layout import lay_out
from raypipe.models.memory import model_size, quick_size
from tests.shapes import save_shape


@pytest.mark.parametrize(("shape", "lora"), [("qwen2.5-7b", None), ("llama-3.2-3b", {"rank": 8})])
def test_the_quick_size_is_that_of_the_model_itself(tmp_path, shape, lora):
    config = ModelConfig(name=str(save_shape(shape, tmp_path)), lora=lora, device="cpu")
    quick, counted = quick_size(config), model_size(config)
    for name in ("parameters", "trained", "element_bytes", "largest_tensor", "largest_layer"):
        assert getattr(quick, name) == pytest.approx(getattr(counted, name), rel=1e-3)


def test_the_warning_has_the_plans_total_and_each_key_saves_what_it_says(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_model", lambda _: "")
    monkeypatch.setattr(host_memory, "available_memory", lambda: 1e9)
    settings = [f"model.name={save_shape('qwen2.5-1.5b', tmp_path)}", "model.device=cpu"]

    def planned(*overrides):
        result = plan.make_plan(load_recipe("quickstart", [*settings, "model.precision=fp32", *overrides]))
        return sum(role["memory_gb"] * role["workers"] for role in result["roles"]), result["warnings"]

    total, warnings = planned()
    (warning,) = (each for each in warnings if "This run needs" in each)
    assert float(re.search(r"about ([\d.]+) GB", warning)[1]) == pytest.approx(total, abs=0.3)
    setting, saved = re.search(r"(model.lora\S+) saves ([\d.]+) GB", warning).groups()
    assert total - planned(setting)[0] == pytest.approx(float(saved), abs=0.3)
    monkeypatch.setattr(host_memory, "available_memory", lambda: (total + 1) * 1e9)
    assert not host_memory.memory_warnings(lay_out(load_recipe("quickstart", settings), {"CPU": 2}, False))


def test_the_check_imports_neither_torch_nor_transformers(tmp_path):
    code = f"""
import sys
from raypipe.commands import capacity, host_memory
from raypipe.config.loading import load_recipe
from raypipe.launch.layout import lay_out
capacity.free_memory = lambda: 0
recipe = load_recipe("quickstart", ["model.name={save_shape("qwen2.5-1.5b", tmp_path)}"])
assert host_memory.memory_warnings(lay_out(recipe, dict(CPU=2), False))
assert not sys.modules.keys() & set(["torch", "transformers"])
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize(
    ("file", "uses"),
    [
        ("memory.max", "anon 300\nfile 500\nshmem 100\n"),
        ("memory/memory.limit_in_bytes", "total_rss 300\ntotal_cache 500\ntotal_shmem 100\n"),
    ],
)
def test_a_containers_limit_counts_less_what_it_cannot_reclaim(tmp_path, monkeypatch, file, uses):
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("1000\n")
    (tmp_path / file).with_name("memory.stat").write_text(uses)
    assert capacity.free_memory() == 600
    (tmp_path / file).write_text("max\n")
    assert capacity.free_memory() > 1e6
