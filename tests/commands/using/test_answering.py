import asyncio
from contextlib import contextmanager

import httpx
import openai
import pytest

from raypipe.commands.using.answering import Answerer
from raypipe.commands.using.chat import chat_api
from raypipe.commands.using.loading import choose_agent, choose_model
from raypipe.config.loading import load_recipe
from raypipe.config.sandbox import SandboxConfig
from raypipe.launch.layout import lay_out
from raypipe.services.grading.grader import Grader
from raypipe.services.sandbox.local import LocalSandbox
from raypipe.store.checkpoints import save_checkpoint
from raypipe.util.errors import InputError, Outage
from tests.command import refusal_of
from tests.scripted import PASSAGE, ScriptedEngine
from tests.scripted_code import HARD_CODED, RIGHT, ZERO
from tests.stored_run import Written

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TURNS = ["<search> France </search>", "<answer> Paris </answer>"]


async def search(query):
    if query == "down":
        raise Outage("the search failed")
    return [PASSAGE]


def chat(tokenizer, turns, key="k", through_helper=False, **request):
    """The reply, and the prompts that the engine was given."""
    engine = ScriptedEngine(tokenizer, turns)
    api = chat_api(
        Answerer(load_recipe("quickstart"), tokenizer, engine, {"retriever": search}).answer, "mine", "k"
    )

    async def call():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(api))
        client = openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1", api_key=key, http_client=http, max_retries=0
        )
        assert [model.id async for model in client.models.list()] == ["mine"]
        if through_helper:
            async with client.chat.completions.stream(model="any", **request) as stream:
                return await stream.get_final_completion()
        reply = await client.chat.completions.create(model="any", **request)
        return [chunk async for chunk in reply] if request.get("stream") else reply

    return asyncio.run(call()), [tokenizer.decode(each.prompt_ids) for each in engine.requests]


def user(content):
    return {"role": "user", "content": content}


def test_the_last_question_is_answered_with_the_steps_beside_it(tokenizer):
    messages = [
        user("Earlier"),
        {"role": "assistant", "content": "x"},
        user([{"type": "text", "text": "Capital?"}]),
    ]
    reply, prompts = chat(tokenizer, TURNS, messages=messages)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Paris", "stop")
    assert ("Capital?" in prompts[0], "Earlier" in prompts[0]) == (True, False)
    assert (reply.steps[0]["query"], PASSAGE.text in reply.steps[0]["given"]) == ("France", True)
    assert reply.usage.completion_tokens == sum(len(tokenizer.encode(turn)) for turn in TURNS)
    chunks, _ = chat(tokenizer, TURNS, messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "Paris"
    silent, _ = chat(tokenizer, ["Hm"] * 3, messages=messages)
    assert (silent.choices[0].message.content, silent.choices[0].finish_reason) == ("", "length")


def test_earlier_messages_may_hold_whatever_openai_allows(tokenizer):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        user([IMAGE, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]),
        user([{"type": "file", "file": {"file_id": "1"}}]),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        user("Capital?"),
    ]
    assert chat(tokenizer, TURNS, messages=messages)[0].choices[0].message.content == "Paris"


@pytest.mark.parametrize(("turns", "content"), [(TURNS, "Paris"), (["Hm"] * 3, "")])
def test_the_clients_stream_helper_returns_with_an_answer_or_with_none(tokenizer, turns, content):
    reply, _ = chat(tokenizer, turns, through_helper=True, messages=[user("Capital?")])
    assert reply.choices[0].message.content == content


@pytest.mark.parametrize(
    ("asked", "status", "message"),
    [
        ({"messages": []}, 400, "no message"),
        ({"messages": [user(" ")]}, 400, "is empty"),
        ({"messages": [user("zq " * 999)]}, 400, "max_context_tokens"),
        ({"messages": [user("z" * 100_001)]}, 400, "at most 100,000"),
        ({"messages": [user("q")], "n": 2}, 400, "body.n: "),
        ({"messages": [user("q")], "temperature": 3}, 400, "body.temperature: "),
        ({"messages": "q"}, 400, "body.messages: "),
        ({"messages": [user([{"type": "text", "text": "What is this?"}, IMAGE])]}, 400, "type image_url"),
        ({"messages": [user("q")], "key": "wrong"}, 401, "token"),
        ({"messages": [user("q")]}, 503, "the search failed"),
    ],
)
def test_a_refusal_names_its_cause(tokenizer, asked, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        chat(tokenizer, ["<search> down </search>"], **asked)
    assert refusal.value.status_code == status


@contextmanager
def coding(tokenizer, programs):
    sandbox, engine = LocalSandbox(SandboxConfig()), ScriptedEngine(tokenizer, programs)
    recipe = load_recipe("tgpr-functions", ["env.max_context_tokens=999"])
    try:
        yield Answerer(recipe, tokenizer, engine, {"sandbox": Grader(sandbox).grade}), engine
    finally:
        asyncio.run(sandbox.close())


def test_a_code_agent_repairs_the_users_program_until_all_of_the_users_tests_pass(tokenizer):
    question = f"Double it.\r\n```python\n{ZERO}\n```\nassert f(11) == 22\nassert f(0) == 0\nassert f(4) == 8"

    async def scenario(answerer):
        with pytest.raises(InputError, match="tests cannot be read"):
            await answerer.answer("assert f(")
        return await answerer.answer(question), await answerer.answer("No tests.")

    with coding(tokenizer, [HARD_CODED, RIGHT, "x = 1"]) as (answerer, engine):
        repaired, untested = asyncio.run(scenario(answerer))
    assert (repaired.answer, untested.answer) == (RIGHT, "x = 1")
    assert "f(0) == 0" in repaired.steps[0]["given"]
    assert f"is wrong:\n```python\n{ZERO}" in tokenizer.decode(engine.requests[0].prompt_ids)


def test_a_run_from_a_cluster_is_asked_on_what_this_machine_has(tmp_path, model_folder):
    settings = ["model.device=cuda", "generator={workers: 8, engine: vllm, tensor_parallel: 2}"]
    settings += [f"retriever={{kind: dense, gpus: 4, encoder: {model_folder}}}", "reward.metric=judged"]
    run = Written(tmp_path, model_folder, "quickstart", *settings, "llm_judge.model=nobody/nothing")
    save_checkpoint(run.directory.checkpoints, 0, [], {}, {})
    layout = lay_out(choose_agent(str(tmp_path), None, None, []).recipe, {"CPU": 2}, False, trains=False)
    assert (layout.generator.max_workers, layout.generator.gpus) == (1, 0)
    assert {section: role.gpus for section, role in layout.served.items()} == {"retriever": 0}


def test_the_model_of_a_deterministic_run_can_be_served(tmp_path, model_folder):
    run = Written(tmp_path, model_folder, "quickstart", "run.deterministic=true", "flow.max_staleness=0")
    save_checkpoint(run.directory.checkpoints, 0, [], {}, {})
    assert choose_model(str(tmp_path), []).checkpoint.step == 0


def test_a_plain_model_needs_a_corpus_and_a_question(model_folder):
    assert "--corpus" in refusal_of("ask", model_folder, "Who?")
    assert "is empty" in refusal_of("ask", model_folder, "")
