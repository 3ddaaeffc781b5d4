"""The agents of docs/your-agent.md and the shipped one, in whole jobs with a tiny model."""

import re
import subprocess
from pathlib import Path

import psutil
import pytest

from raypipe.plugins import Problem, rehearse
from tests.audit import audit, lines
from tests.command import refusal_of, result_of
from tests.jobs.local_run import RAYPIPE
from tests.processes import is_alive
from tests.templates import save_model_with_phrases
from tests.waiting import eventually, free_port

PAGE = Path(__file__).parents[3] / "docs/your-agent.md"
*AGENTS, RECIPE, QUESTIONS, TRANSCRIPTS = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)
FRAMEWORKS = dict(zip(("openai", "agents", "langgraph"), AGENTS, strict=True))
SMALL = ["model.precision=fp32", "model.device=cpu", "env.max_action_tokens=16", "env.concurrency=2"]
TAUGHT = ["warm_start.lr=0.01", "warm_start.epochs=50", "learner.lr=1e-3", "generator.temperature=2"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    phrases = ['<tool_call>{"name":"price","arguments":{"item":"', '"}}</tool_call>', "assistant"]
    phrases += ["Tools:\nprice(item: string) Look up a price.", "What does ", " cost?", "pen"]
    return f"model.name={save_model_with_phrases(tmp_path_factory.mktemp('smollm2'), phrases)}"


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}.items():
        monkeypatch.setenv(name, value)
    files = {"my_agent.yaml": RECIPE, "questions.jsonl": QUESTIONS, "transcripts.jsonl": TRANSCRIPTS}
    for name, text in (files | {"my_agent.py": FRAMEWORKS["openai"]}).items():
        Path(name).write_text(text)


@pytest.mark.parametrize(
    "name", ["openai", *(pytest.param(n, marks=pytest.mark.slow) for n in ("agents", "langgraph"))]
)
def test_an_agent_trains_as_trees_and_then_answers(name, model, no_ray):
    Path("my_agent.py").write_text(FRAMEWORKS[name])
    result_of("train", "my_agent.yaml", model, *SMALL, *TAUGHT, "env.replay=true")
    shown, steps = (
        lines(Path("runs/mine/eval/validation-000000.jsonl"))[0],
        lines(Path("runs/mine/metrics.jsonl"))[1:],
    )
    assert (shown["prediction"], shown["tool_calls"], shown["reward"]) == ("3", 1, 1)
    assert audit("runs/mine")["trained"] == 6 and sum(step["rollout/replayed_tokens"] for step in steps) > 0
    assert sum(step["rollout/early_forks"] + step["rollout/failed_episodes"] for step in steps) == 0
    assert max(step["learner/grad_norm"] for step in steps) > 0
    assert result_of("ask", "runs/mine", "What does a pen cost?")["answer"] == "3"


def test_the_shipped_agent_searches_its_corpus(model):
    turns = ['<tool_call>{"name":"search","arguments":{"name":"Sales Gagi"}}</tool_call>', "Vemel"]
    problem = Problem("world", "1", "Where was Sales Gagi born?", ("Vemel",))
    limits = [model, "env.max_action_tokens=99", "env.concurrency=1"]
    group = rehearse("sdk-agent", problem, lambda text, _: turns["born in Vemel" in text], limits)
    assert [leaf.reward for leaf in group.kept_leaves()] == [1] * 6


def test_what_cannot_work_is_refused_before_training(model, no_ray):
    for settings, words in {
        ("env.file=null",): "either `file` or `command`",
        ("env.file=null", "env.command=[no-such-program]"): "no-such-program",
        ("env.file=null", "env.command=[sh, --api-key=abc]"): "would be stored and logged",
        ("env.file=questions.jsonl",): "needs a function `run",
    }.items():
        assert words in refusal_of("train", "my_agent.yaml", model, *settings)


@pytest.mark.slow
def test_the_same_agent_answers_through_the_served_export(model, no_ray):
    result_of("train", "my_agent.yaml", model, *SMALL, *TAUGHT, "run.steps=1")
    result_of("export", "runs/mine", "my-model")
    port, log, agent = free_port(), Path("log"), {}
    with log.open("w") as output:
        command = [*RAYPIPE, "serve", "model", "my-model", "model.precision=fp32", f"--port={port}"]
        server = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        eventually(lambda: server.poll() is not None or "Serving" in log.read_text(), "the model")
        exec(FRAMEWORKS["openai"], agent)
        problem = Problem("asked", "0", "What does a pen cost?", ())
        assert agent["run"](problem, f"http://127.0.0.1:{port}/v1", "any") == "3", log.read_text()
    finally:
        server.terminate()
        server.wait(60)


# Each kind of victim is killed by the first episode that gets there.
KILLS = """
import os, pathlib, signal, psutil
play = run

def run(problem, base_url, api_key):
    answer, worker = play(problem, base_url, api_key), psutil.Process()
    with pathlib.Path({folder!r}, "pids").open("a") as pids:
        print(worker.pid, file=pids)
    count = len(pathlib.Path({folder!r}, "pids").read_text().split())
    for after, victim in zip((3, 12, 40), (worker, *worker.parents()[1::-1])):
        if count >= after and not (marker := pathlib.Path({folder!r}, f"killed{{after}}")).exists():
            marker.mkdir()
            victim.kill()
            break
    return answer
"""


@pytest.mark.slow
def test_a_killed_worker_fork_server_and_generator_lose_no_problem(model, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("my_agent.py").write_text(FRAMEWORKS["openai"] + KILLS.format(folder=str(tmp_path)))
    result = subprocess.run(
        [*RAYPIPE, "train", "my_agent.yaml", model, *SMALL, *TAUGHT, "run.steps=8", "eval.splits=[]"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and len(list(tmp_path.glob("killed*"))) == 3, result.stderr
    counts = audit("runs/mine")
    assert (counts["trained"], counts["dropped"]) == (16, 0) and "generator-0 died" in result.stderr
    pids = set(map(int, Path("pids").read_text().split()))
    eventually(
        lambda: not any(each.pid in pids and is_alive(each) for each in psutil.process_iter()), "kills", 60
    )
