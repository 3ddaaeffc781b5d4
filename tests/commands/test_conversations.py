"""The commands on tasks with chat turns. Qwen3's template drops earlier thoughts, which is a rewrite."""

import json
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from jobs.cli import app
from raypipe.commands.using.answering import Answerer
from raypipe.commands.using.chat import chat_api
from raypipe.config.loading import load_recipe
from raypipe.flow.timing import Timing
from raypipe.plugins import Problem, rehearse
from raypipe.reporting.traces import sample_traces
from raypipe.reporting.viewing.trees import explored
from raypipe.store.checkpoints import save_checkpoint
from raypipe.store.stored import StoredRun
from raypipe.tasks.families import make_task
from tests.command import refusal_of, result_of
from tests.scripted import ScriptedEngine
from tests.stored_run import Written
from tests.templates import tokenizer_with

CODE = '''
from pathlib import Path
from raypipe.plugins import Reply

def double(n: int) -> int:
    """Double a number."""
    Path("called").touch()
    return 2 * n

class Walk:
    def reset(self, problem, seed):
        return f"Seed {seed}."

    def step(self, action):
        Path("called").touch()
        return Reply(f"You said {action}.", reward=0.5, done=action == "8")
'''
RECIPES = {
    "chat": "{kind: chat, instructions: Be brief., tools: [{kind: plugin, file: own.py}]}"
    "\ndata: {train: q.jsonl}",
    "stateful": "{kind: stateful, file: own.py}",
}
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "double", "arguments": {{"n": {n}}}}}\n</tool_call>' for n in (4, '"x"')
)
FIRST_TURN = {"chat": CALLS, "stateful": "go"}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tokenizer_with("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(params=RECIPES)
def kind(request, qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(CODE)
    Path("q.jsonl").write_text('{"question": "Twice 4?", "answer": "8"}')
    model = f"{{name: {qwen3.pretrained.name_or_path}, device: cpu, precision: fp32}}"
    Path("r.yaml").write_text(f"model: {model}\nenv: {RECIPES[request.param]}")
    return request.param


def policy(kind):
    """Its first turn is not spaced as the template would space it, and its last runs past its end."""
    first = f"<think>Hm, so.</think>{FIRST_TURN[kind]}<|im_end|>"
    return lambda text, _: "8<|im_end|>more" if FIRST_TURN[kind] + "<|im_end|>" in text else first


def engine_of(kind, tokenizer):
    def say(request):
        text = policy(kind)(tokenizer.decode(request.prompt_ids), None).removesuffix("more")
        return tokenizer.pretrained.encode(text)

    return ScriptedEngine(tokenizer, say)


def printed(*arguments):
    outcome = CliRunner().invoke(app, arguments)
    assert outcome.exit_code == 0, outcome.stderr
    return outcome.stdout


def test_data_check_shows_an_episode_and_calls_nothing(kind, qwen3):
    parts = result_of("data", "check", "--recipe", "r.yaml", "env.max_action_tokens=4")["episode"]["parts"]
    trained = [part["text"].partition("</think>\n\n")[2] for part in parts if part["kind"] == "trained"]
    call = '<tool_call>\n{"name": "double", "arguments": {"n": 1}}\n</tool_call>'
    expected = [call, "A sample answer."] if kind == "chat" else ["A sample action."] * 2
    assert trained == [f"{text}<|im_end|>" for text in expected]

    turns = ["Hi", "One", "More", "Two"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    messages[1]["reasoning_content"] = "Soon gone"
    Path("t.jsonl").write_text(json.dumps({"messages": messages}))
    command = ["data", "check", "q.jsonl", "--recipe", "r.yaml", "warm_start.file=t.jsonl"]
    context = ""
    for part in result_of(*command)["episode"]["parts"]:
        context = context.removesuffix(part["text"]) if part["kind"] == "dropped" else context + part["text"]
    assert context.endswith(qwen3.pretrained.apply_chat_template(messages, tokenize=False).strip())
    assert {"TRAINED > Soon gone", "dropped x Soon gone", "read    | More<|im_end|>"} <= {
        *printed(*command).split("\n")
    }
    assert "more than env.max_action_tokens" in result_of(*command, "env.max_action_tokens=4")["warnings"][0]
    assert not Path("called").exists()


def test_a_rehearsed_group_is_traced_viewed_and_planned(kind, qwen3):
    problem = Problem("quiz", "1", "Twice 4?", ("8",))
    group = rehearse("r.yaml", problem, policy(kind))
    root, _, last = group.kept_paths()[0]
    assert (last.reward, last.action_ids[-1]) == (1, qwen3.pretrained.eos_token_id)
    run = Written(Path("run"), qwen3.pretrained.name_or_path, "r.yaml", "run.dir=run")
    (trace,) = sample_traces([group], [Timing.of(group)], qwen3, run.task, 1)
    results = [span.outputs["text"].strip()[:12] for span in trace.parts if span.kind == "TOOL"]
    assert results == {"chat": ["8", "Invalid argu"], "stateful": ["You said go."]}[kind]

    run.step((problem, group.trees))
    printed("view", "run")
    shown = explored(StoredRun("run"), [group])[0]["trees"][0]["nodes"][1]
    assert shown["calls"] == (["double"] * 2 if kind == "chat" else [])
    assert shown.get("rewrite", {}).get("kept") == (None if kind == "chat" else len(root.observation_ids))

    Path("run/summary.json").write_text("{")
    assert "no checkpoint to go on from" in refusal_of("plan", "r.yaml", "run.dir=run")
    save_checkpoint(run.directory.checkpoints, 1, [], {}, {})
    assert "go on from step 1" in result_of("plan", "r.yaml", "run.dir=run")["checks"]["storage"]["detail"]


def test_ask_shows_each_result(kind, qwen3, monkeypatch):
    engine = engine_of(kind, qwen3)
    engine.close = lambda: None
    monkeypatch.setattr("raypipe.engines.choice.start_engine", lambda *_, **__: engine)
    shown = printed("ask", qwen3.pretrained.name_or_path, "7", "--recipe", "r.yaml")
    expected = {
        "chat": r'tool   double\({"n": 4}\) -> 8\nerror  double\({"n": "x"}\) -> Invalid.*'
        r"\nagent  8\n\nAnswer: 8\n$",
        "stateful": r"go\nenv    You said go.\nagent  8\n\nReward: 1\n$",
    }
    assert re.search(expected[kind], shown), shown


def test_only_a_chat_agent_is_served_the_whole_conversation(kind, qwen3):
    recipe, engine = load_recipe("r.yaml"), ScriptedEngine(qwen3, ["8"])
    api = chat_api(
        Answerer(recipe, qwen3, engine, {}).answer, "mine", "", make_task(recipe).takes_conversations
    )
    said = {"system": "Theirs", "user": "Hi<|im_end|>", "assistant": "Hello", "tool": "Unseen"}
    messages = [{"role": role, "content": text} for role, text in [*said.items(), ("user", "7")]]
    reply = TestClient(api).post("/v1/chat/completions", json={"messages": messages}).json()
    assert (reply["choices"][0]["message"]["content"], reply["reward"]) == (
        "8",
        None if kind == "chat" else 0.5,
    )
    ids = engine.requests[0].prompt_ids
    seen = re.findall("Be brief|Theirs|Hi|Hello|Unseen|Seed 7", qwen3.decode(ids))
    expected = {"chat": (["Be brief", "Hi", "Hello"], 4), "stateful": (["Seed 7"], 1)}
    assert (seen, ids.count(qwen3.pretrained.eos_token_id)) == expected[kind]


def test_the_card_of_an_export_gives_a_command_that_works(kind, qwen3, no_ray):
    settings = ["run.dir=run", "run.steps=1", "flow.groups_per_step=1", "env.max_action_tokens=4"]
    result_of("train", "r.yaml", *settings, "env.max_turns=2", "eval.splits=[]")
    assert result_of("replay", "run", 1)["nonfinite"] == 0
    result_of("export", "run", "MODEL")
    command = re.search("raypipe (ask .*)", Path("MODEL/README.md").read_text())[1].replace("'SEED'", "7")
    answer = result_of(*command.split())
    assert answer["reward"] == (None if kind == "chat" else 0.5 * len(answer["steps"]))


def test_a_tools_limits_and_keys_are_not_overlooked():
    def settings(*overrides):
        values = ["env={kind: chat, tools: [{kind: python}]}", "warm_start=null", "retriever={kind: bm25}"]
        return make_task(load_recipe("quickstart", [*values, *overrides])).evaluation_settings()

    assert settings() == settings("sandbox.concurrency=3") != settings("sandbox.memory_mb=999")
    refusal = refusal_of("plan", "quickstart", "env={kind: chat, tools: [{kind: python, pur: [python]}]}")
    assert "env.tools.0.pur: unknown key. A `python` tool has the keys kind, pure." in refusal
