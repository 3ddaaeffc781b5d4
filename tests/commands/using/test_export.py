import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from transformers import AutoModelForCausalLM, AutoTokenizer

from raypipe.evaluation.predictions import Prediction
from raypipe.launch.restoring import start_learner
from raypipe.launch.resuming import Start
from raypipe.reporting.mlflow_store import open_experiment
from raypipe.store.checkpoints import save_checkpoint
from tests.command import refusal_of, result_of
from tests.learning.plain import random_group
from tests.stored_run import Written
from tests.tiny import plain_logprobs, plain_scores, tiny_model
from tests.tiny_folder import TEMPLATE, save_tiny_model

pytestmark = pytest.mark.usefixtures("one_rank")
IDS = list(range(3, 40))


def trained(folder, model_folder, *settings, source="quickstart"):
    run = Written(folder, model_folder, source, "model.device=cpu", "model.precision=fp32", *settings)
    learner = start_learner(run.recipe, Start())
    learner.step([random_group(random.Random(seed), seed, tiny_model()) for seed in range(3)], lr=0.02)
    save_checkpoint(run.directory.checkpoints, 0, learner.optimizer.state(), {}, {})
    return run, learner


@pytest.mark.parametrize("settings", [[], ["model.lora.rank=4"], ["model.lora.rank=4", "learner.zero=3"]])
def test_stock_transformers_gives_the_learners_logits_and_not_the_base_models(
    tmp_path, model_folder, settings
):
    """An export whose adapter was not merged in would lack all of the training."""
    run, learner = trained(tmp_path / "run", model_folder, *settings)
    result_of("export", run.path, tmp_path / "model")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert not list((tmp_path / "model").glob("adapter*"))
    assert plain_scores(model, IDS[:1], IDS[1:]) == pytest.approx(learner.probe(IDS).logprobs, abs=1e-4)
    assert (plain_logprobs(model, IDS) - plain_logprobs(tiny_model(), IDS)).abs().mean() > 0.05
    assert model.generation_config.eos_token_id == [0, 1]
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template == TEMPLATE


def test_an_export_has_its_card_and_acts_as_its_run_and_is_registered(tmp_path, model_folder):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    settings = ["run.name=<b>*x*", "env.max_action_tokens=6", "env.max_turns=1", f"tracking.uri={uri}"]
    run, _ = trained(tmp_path / "run", model_folder, *settings)
    run.evaluate([Prediction("d", "0", "q", ["a"])], em=0.5, intervals={"em": [0.25, 0.75]})
    result = result_of("export", run.path, tmp_path / "model", "--register=mine")
    card = (tmp_path / "model/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "| exact match | 0.500 (0.250 to 0.750) |" in card
    assert r"# \<b\>\*x\*" in card
    asked = result_of("ask", tmp_path / "model", "Who?")
    assert (asked, asked["written_tokens"]) == (result_of("ask", run.path, "Who?"), 12)

    again = result_of("export", run.path, tmp_path / "small", "--register=mine", "--precision=bf16")
    assert (result["version"], again["version"]) == (1, 2)
    source = MlflowClient(uri, uri).get_model_version_download_uri("mine", "2")
    assert AutoModelForCausalLM.from_pretrained(Path(download_artifacts(source))).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["acme/agent", "agent:1", " ", ".."])
def test_a_name_that_mlflow_refuses_is_refused_before_anything_is_written(tmp_path, model_folder, name):
    run = Written(tmp_path / "run", model_folder, "quickstart", "tracking.experiment=refused")
    save_checkpoint(run.directory.checkpoints, 0, [], {}, {})
    assert "refuses the name" in refusal_of("export", run.path, tmp_path / "model", "--register", name)
    client, experiment = open_experiment(run.recipe.tracking)
    assert (client.search_logged_models([experiment]), (tmp_path / "model").exists()) == ([], False)


@pytest.mark.slow
def test_what_libraries_print_on_import_stays_out_of_the_result(tmp_path, model_folder):
    run, _ = trained(tmp_path / "run", model_folder)
    command = [sys.executable, "-m", "jobs.export", run.path, tmp_path / "model", "--json"]
    unset = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    said = subprocess.run(command, env=unset, check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(said) == {"path": str(tmp_path / "model"), "step": 0}


def test_what_cannot_be_exported_is_named_and_nothing_is_left_or_lost(tmp_path, model_folder):
    run, _ = trained(tmp_path / "run", model_folder)
    other = save_tiny_model(tmp_path / "other", hidden_size=16)
    assert "new or empty" in refusal_of("export", run.path, other)
    assert "neither a run" in refusal_of("export", other, tmp_path / "out")
    assert "does not fit" in refusal_of("export", run.path, tmp_path / "out", f"model.name={other}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "run"]


@pytest.mark.parametrize(
    "section",
    [
        {"retriever": {"kind": "remote", "url": "http://127.0.0.1:9/retrieve", "key_variable": "HOME"}},
        {"env": {"kind": "plugin", "file": "theirs.py"}},
        {"sandbox": {"kind": "unsafe"}},
    ],
)
def test_a_folders_settings_run_no_code_and_call_nobody_unless_they_are_named(tmp_path, section):
    folder = save_tiny_model(tmp_path / "model")
    Path(folder, "agent.yaml").write_text(yaml.safe_dump({"data": {"world": {}}} | section))
    assert f"--recipe {folder}/agent.yaml" in refusal_of("ask", folder, "Who?")
