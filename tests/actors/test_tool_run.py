"""A whole run whose agent calls a real MCP server, and what a crash of a tool actor does to a call."""

import asyncio
import json
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from ray.exceptions import ActorDiedError

from actors.driver.run import run_recipe
from actors.workers.tools import call_through
from raypipe.config.loading import make_recipe
from raypipe.data.records import to_json_lines
from raypipe.launch.inputs import load_inputs
from raypipe.launch.resuming import check_same_run
from raypipe.store.stored import StoredRun
from raypipe.tasks.chat.toolbox import tool_services
from raypipe.util.errors import Crashed, InputError
from tests.audit import audit, lines
from tests.mcp_server import entry, logged
from tests.processes import is_alive
from tests.tasks.chat.test_toolbox import FUNCTIONS, recipe_with
from tests.templates import tokenizer_with

QUESTIONS = [{"question": f"Price {n}?", "answers": ["4"]} for n in range(4)]


def transcript(question, answer):
    call = {"function": {"name": "price", "arguments": {"item": "pear"}}}
    return {
        "messages": [
            {"role": "user", "content": question["question"]},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "4"},
            {"role": "assistant", "content": answer},
        ]
    }


def test_an_mcp_server_serves_a_training_run(tmp_path, in_process, capsys):
    tokenizer_with("qwen2_5", tmp_path / "model")
    (tmp_path / "rows.jsonl").write_bytes(to_json_lines(QUESTIONS))
    # Half of the demonstrations answer wrongly, so that a group's rewards differ.
    shown = [transcript(question, answer) for question in QUESTIONS[:2] for answer in "45"]
    (tmp_path / "shown.jsonl").write_bytes(to_json_lines(shown))
    (tmp_path / "more.py").write_text("from rates import RATE\ndef tax(): return RATE")
    (tmp_path / "rates.py").write_text("RATE = 1")
    tools = [entry(tmp_path / "log", only=["price"]), {"kind": "plugin", "file": f"{tmp_path}/more.py"}]
    model = {"name": f"{tmp_path}/model", "precision": "fp32", "device": "cpu"}
    values = {
        "run": {"dir": f"{tmp_path}/run", "steps": 2, "timeout_s": 300},
        "model": model | {"chat_template": "shipped:templates/chatml-tools.jinja"},
        "data": {"train": f"{tmp_path}/rows.jsonl", "validation_share": 0},
        "env": {
            "kind": "chat",
            "tools": tools,
            "max_turns": 1,
            "max_action_tokens": 64,
            "max_context_tokens": 512,
        },
        "warm_start": {"file": f"{tmp_path}/shown.jsonl", "epochs": 60, "lr": 0.01},
        "generator": {"temperature": 0.5},
        "flow": {"groups_per_step": 2, "max_staleness": 0},
    }
    summary = run_recipe(make_recipe(values, (), "The recipe"), in_process=in_process)

    assert (summary["status"], audit(tmp_path / "run")) == (
        "finished",
        {"trained": 4, "dropped": 0, "open": 0},
    )
    steps = lines(tmp_path / "run/metrics.jsonl")[-2:]
    assert any(step["learner/grad_norm"] > 0 for step in steps)
    run = StoredRun(f"{tmp_path}/run")
    nodes = [
        node for step in (1, 2) for group in run.groups(step) for tree in group.trees for node in tree.nodes
    ]
    served = [call for node in nodes for call in node.info.get("calls", []) if not call["is_error"]]
    assert served and all(call["result"] == str(len(call["arguments"]["item"])) for call in served)
    pids, items = zip(*logged(tmp_path / "log"), strict=True)
    assert items.count("pear") >= sum(call["arguments"]["item"] == "pear" for call in served) > 1
    with suppress(psutil.NoSuchProcess):  # On Ray its actor is killed, and it exits as its input closes.
        server, deadline = psutil.Process(*set(pids)), time.monotonic() + 30
        while is_alive(server):
            assert time.monotonic() < deadline
            time.sleep(0.1)

    (tmp_path / "rates.py").write_text("RATE = 2")
    inputs = load_inputs(make_recipe(values, (), "The recipe"), is_local=True)
    check_same_run(run, inputs)
    assert not in_process or "changed since the last launch: env.tools.1." in capsys.readouterr().err
    inputs.recipe.env_tools.pop()
    with pytest.raises(InputError, match=r"env\.tools\.1\.kind: 'plugin' -> None"):
        check_same_run(run, inputs)


@pytest.mark.parametrize(("name", "tries"), [("look", 2), ("buy", 1)])
def test_after_a_crash_only_a_pure_call_is_made_again(name, tries, monkeypatch):
    made = []

    async def crash(*arguments):
        made.append(arguments)
        raise ActorDiedError

    monkeypatch.setattr("actors.workers.tools.until_up", lambda actor: asyncio.sleep(0))
    service = tool_services(recipe_with(FUNCTIONS | {"pure": ["look"]}))["tools"]
    call = call_through([SimpleNamespace(call=SimpleNamespace(remote=crash))], service, 60)
    with pytest.raises(Crashed):
        asyncio.run(call(0, name, json.dumps({})))
    assert len(made) == tries


def test_calls_avoid_the_tools_of_a_lost_node_until_they_are_back():
    class Tool:
        def __init__(self, name, node):
            self.call = SimpleNamespace(remote=self._call)
            self.__ray_ready__ = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=node.wait))
            self._name, self._node = name, node

        async def _call(self, *_):
            if not self._node.is_set():
                raise ActorDiedError
            return self._name

    async def scenario():
        lost, kept = asyncio.Event(), asyncio.Event()
        kept.set()
        service = tool_services(recipe_with(FUNCTIONS | {"pure": ["look"]}))["tools"]
        call = call_through([Tool("a", lost), Tool("b", lost), Tool("c", kept)], service, 60)

        async def answerers(name):
            return {await call(0, name, str(n)) for n in range(30)}

        assert await answerers("look") == await answerers("buy") == {"c"}
        lost.set()
        await asyncio.sleep(0)
        assert await answerers("look") == await answerers("buy") == {"a", "b", "c"}

    asyncio.run(scenario())
