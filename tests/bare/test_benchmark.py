"""benchmarks/gpu.py, in a process that can import only torch, transformers and what those require."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu.py"
# Python takes a module that is None in `sys.modules` to be missing.
WITHOUT = """
import runpy, sys
_, hidden, *sys.argv = sys.argv
sys.modules.update(dict.fromkeys(hidden.split(",")))
sys.path[0] = sys.argv[0].rpartition("/")[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def other_modules():
    """Return the installed modules that `pip install torch transformers` would not bring."""
    needed, waiting = set(), [Requirement("torch"), Requirement("transformers")]
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in needed:
                needed.add(key)
                requirements = map(Requirement, metadata.requires(wanted.name) or [])
                waiting += [
                    each for each in requirements if not each.marker or each.marker.evaluate({"extra": extra})
                ]
    kept = {name for name, _ in needed} | {"raypipe"}
    owners = metadata.packages_distributions()
    return {module for module, names in owners.items() if kept.isdisjoint(map(canonicalize_name, names))}


def run(*flags, hidden=()):
    command = [sys.executable, "-c", WITHOUT, ",".join({*hidden, "actors", "jobs"}), SCRIPT, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=500, cwd=SCRIPT.anchor)


@pytest.mark.slow
def test_every_part_runs_with_only_torch_and_transformers_and_both_sides_do_the_same_work():
    hidden = other_modules() - sys.stdlib_module_names
    assert "pytest" in hidden
    done = run("--quick", "--json", hidden=hidden)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    learner, sampled = result["learner"], result["engine"]["sampled_tokens"]
    assert result["ratio"] == learner["speed_up"] > 0
    assert learner["gradient_gap"] < (1e-4 if result["hardware"] == "cpu" else 0.1)
    assert learner["packed_tokens"] < learner["path_tokens"] < learner["padded_tokens"]
    assert sampled["engine"] == sampled["generate"]
    assert 0 < result["flex"]["graphs"] < len(result["flex"]["pack_sizes"])
    assert result["snapshot"]["gigabytes"] > 0


def test_at_its_time_limit_it_reports_what_did_not_end():
    done = run("--quick", "--json", "--seconds", "0", "--parts", "learner")
    result = json.loads(done.stdout)
    assert (done.returncode, result["ratio"], list(result["errors"])) == (1, None, ["learner"])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_gpu_the_full_size_is_refused():
    done = run()
    assert (done.returncode, done.stdout) == (2, "")
    assert "--quick" in done.stderr
