"""The main job on real questions and a real model, through `ray job submit`, vLLM and two ranks."""

import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from raypipe.config.loading import load_recipe
from tests.audit import audit, lines
from tests.command import result_of
from tests.jobs.autoscaled import Cluster

CHECKOUT = Path(__file__).parents[2]
STEPS = 10
pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.timeout(3600)]


def test_xquad_trains_and_the_sampler_stays_at_the_learners_weights(tmp_path, real_data):
    if not try_to_load_from_cache(load_recipe("xquad").model.name, "model.safetensors"):
        pytest.skip("needs the model that `make setup` downloads")
    project = tmp_path / "project"
    for name in ("actors", "configs", "jobs", "raypipe"):
        shutil.copytree(CHECKOUT / name, project / name)
    result_of("data", "prepare", real_data / "squad/xquad.en.json", "--out", project / "data/xquad")
    settings = [f"run.dir={tmp_path}/run", f"run.steps={STEPS}", "generator.engine=vllm", "learner.workers=2"]
    command = ["python", "-m", "jobs.train", "xquad", *settings, "eval={splits: [test], limit: 32}"]
    with Cluster(tmp_path, store_bytes=2_000_000_000).started() as cluster:
        job = cluster.ray_job("submit", "--working-dir", ".", "--", *command, cwd=project, log="job.log")
        assert job.wait(3400) == 0, (tmp_path / "job.log").read_text()
        assert audit(tmp_path / "run")["trained"] == 8 * STEPS

    assert "the vllm engine" in (tmp_path / "job.log").read_text()
    gaps = [step["learner/sampler_gap"] for step in lines(tmp_path / "run/metrics.jsonl")[1:]]
    probes = re.findall(
        r"Loaded weights (\d+)\. Log-probabilities differ from the learner's by (\S+)",
        (tmp_path / "run/run.log").read_text(),
    )
    print(f"Sampler gaps: {gaps}\nProbe differences: {probes}")
    assert gaps[0] < 0.05
    assert int(probes[-1][0]) == STEPS
    assert max(float(gap) for _, gap in probes) < 0.1  # half the limit
