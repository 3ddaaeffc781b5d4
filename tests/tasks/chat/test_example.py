"""The example of docs/agents.md, with a tiny model."""

import json
import re
from pathlib import Path

import pytest

from raypipe.config.loading import load_recipe
from raypipe.models.tokenizer import Tokenizer
from raypipe.plugins import Problem, rehearse
from tests.audit import audit, lines
from tests.command import refusal_of, result_of
from tests.templates import save_model_with_phrases, template_file

PAGE = Path(__file__).parents[3] / "docs/agents.md"
SYSTEM = """Answer with a number.
Tools:
price(item: string) Look up the price of an item.
multiply(a: integer, b: integer) Multiply two numbers."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    phrases = ['<tool_call>{"name":"', '","arguments":{"', "}}</tool_call>", "assistant", "tool"]
    phrases += [*SYSTEM.splitlines(), "price", "multiply", "item", "What do ", " cost?"]
    return f"model.name={save_model_with_phrases(tmp_path_factory.mktemp('smollm2'), phrases)}"


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in zip(
        ("store.py", "store.yaml", "orders.jsonl", "transcripts.jsonl"), blocks, strict=True
    ):
        Path(name).write_text(text)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=',:')}</tool_call>"


def test_the_shipped_template_shows_the_tools_and_their_results(model):
    turns = [call("price", item="pad") + call("price", item=1), call("multiply", a=2, b=6), "12"]
    problem = Problem("orders", "1", "What do 2 pads cost?", ("12",))
    group = rehearse("store.yaml", problem, lambda text, _: turns[text.count(">assistant") - 1], [model])
    root, first, second, last = group.kept_paths()[0]
    decode = Tokenizer.of(load_recipe("store.yaml", [model]).model).decode
    assert decode(root.observation_ids) == (
        f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
        "<|im_start|>user\nWhat do 2 pads cost?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [each["is_error"] for each in first.info["calls"]] == [False, True]
    assert (
        decode(second.observation_ids)
        == "<|im_end|>\n<|im_start|>tool\n12<|im_end|>\n<|im_start|>assistant\n"
    )
    assert last.reward == 1


def test_a_whole_job_learns_its_transcript_and_then_trains(model, no_ray):
    settings = [
        "run.dir=run",
        "run.steps=1",
        "model.precision=fp32",
        "model.device=cpu",
        "warm_start.lr=0.01",
    ]
    settings += ["warm_start.epochs=50", "flow.groups_per_step=2", "env.max_action_tokens=24"]
    result_of("train", "store.yaml", model, *settings)
    shown = lines(Path("run/eval/validation-000000.jsonl"))[0]
    assert (shown["prediction"], shown["tool_calls"], shown["reward"]) == ("15", 2, 1)
    assert lines(Path("run/metrics.jsonl"))[1]["rollout/tool_calls"] > 0
    assert audit("run")["trained"] == 2


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("null", "The chat template has no tools"),
        (template_file("glm4moe"), "does not write tool calls in a syntax that raypipe can read"),
        (template_file("deepseek_r1_distill"), "describe the tools in env.instructions"),
    ],
)
def test_a_template_that_cannot_call_tools_is_refused_at_the_start(template, message, model):
    refusal = refusal_of(
        "train", "store.yaml", model, f"model.chat_template={template}", "env.instructions=null"
    )
    assert message in refusal and "model.chat_template" in refusal
