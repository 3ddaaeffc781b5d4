import asyncio
import gc
import json
import threading
from pathlib import Path

import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model

from raypipe.util.errors import InputError
from raypipe.util.storage import home
from tests.command import result_of
from tests.commands.using.test_export import trained
from tests.tiny_run import tiny_overrides

QUESTIONS = ["Who?", "Where is the river?"]
# Whatever the model writes is its answer, so that even an untrained one gives one.
ECHO = """
from raypipe.plugins import Reply

class Echo:
    def reset(self, problem, seed):
        return problem.question

    def step(self, action):
        return Reply(answer=action)
"""


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    """The tests' own store is the one that `load_model` looks in."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home()}/mlflow.db")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("lora", [["model.lora.rank=4"], pytest.param([], marks=pytest.mark.slow)])
def test_a_registered_model_answers_as_its_run_does(tmp_path, model_folder, one_rank, lora):
    Path("echo.py").write_text(ECHO)
    Path("rows.jsonl").write_text('{"question": "Who?"}\n')
    env = {
        "kind": "stateful",
        "file": f"{tmp_path}/echo.py",
        "max_action_tokens": 8,
        "max_context_tokens": 512,
    }
    Path("echo.yaml").write_text(yaml.safe_dump({"data": {"train": f"{tmp_path}/rows.jsonl"}, "env": env}))
    run, _ = trained(tmp_path / "run", model_folder, *lora, source="echo.yaml")
    uri = f"models:/echo/{result_of('export', run.path, 'model', '--register=echo')['version']}"
    with pytest.raises(InputError, match="If you trust it"):
        load_model(uri)

    threads = set(threading.enumerate())
    model = load_model(uri, model_config={"recipe": "model/agent.yaml"})
    (agent_thread,) = (each for each in set(threading.enumerate()) - threads if "until_stopped" in each.name)

    async def in_a_notebook(predict):
        return predict(pd.DataFrame({"question": QUESTIONS}))

    expected = [result_of("ask", run.path, question)["answer"] for question in QUESTIONS]
    assert model.predict(QUESTIONS) == asyncio.run(in_a_notebook(model.predict)) == expected
    assert expected[0] not in ("", result_of("ask", model_folder, "Who?", "--recipe=echo.yaml")["answer"])
    del model
    gc.collect()
    assert not agent_thread.is_alive()


@pytest.mark.slow
def test_a_registered_search_agent_needs_no_settings(tmp_path, model_folder, no_ray):
    result_of("train", "quickstart", *tiny_overrides(model_folder, "run", "run.steps=1"))
    result_of("export", "run", "model", "--register=searcher")
    question = json.loads(Path("run/world/train.jsonl").read_text().splitlines()[0])["question"]
    asked = result_of("ask", "run", question)
    assert asked["steps"][0]["query"] and asked["answer"]
    assert load_model("models:/searcher/1").predict(question) == [asked["answer"]]
