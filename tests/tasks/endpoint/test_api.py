"""The endpoint as `raypipe serve model` offers it, called by OpenAI's own client."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import openai
import pytest

from raypipe.config.env import ChatEnvConfig
from raypipe.protocols.engine import Completion
from raypipe.tasks.endpoint.api import endpoint_api
from raypipe.tasks.endpoint.renderer import Renderer
from raypipe.tasks.endpoint.serving import ServedModel
from raypipe.util.http_server import BackgroundServer
from tests.tasks.conversation.episodes import ADD, LIMITS, TOOLS, WRITERS, production, sampled
from tests.templates import tokenizer_with

HELLO = [{"role": "user", "content": "Hello"}]


class Speaking:
    """An engine that writes a text token by token, as far as the request lets it."""

    def __init__(self, tokenizer, text):
        self.tokenizer, self.text, self.prompts, self.written = tokenizer, text, [], 0
        self.pause_at, self.resumed, self.is_cancelled = None, asyncio.Event(), asyncio.Event()

    async def generate(self, request):
        self.prompts.append(prompt := self.tokenizer.decode(request.prompt_ids))
        completion = Completion()
        for token in sampled(self.tokenizer, self.text(prompt) if callable(self.text) else self.text):
            if self.written == self.pause_at:
                try:
                    await self.resumed.wait()
                except asyncio.CancelledError:
                    self.is_cancelled.set()
                    raise
            self.written += 1
            completion.append(token, -0.5, 0, request, self.tokenizer)
            if completion.finish_reason:
                return completion
        raise RuntimeError("out of memory")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name) or made.setdefault(name, tokenizer_with(name, tmp_path_factory.mktemp(name)))
    )


@asynccontextmanager
async def served(engine):
    model = ServedModel(engine, Renderer(ChatEnvConfig(**LIMITS), engine.tokenizer))
    server = BackgroundServer(endpoint_api(lambda _: model, "tiny", "right-key"))
    try:
        async with openai.AsyncOpenAI(
            base_url=f"{server.address}/v1", api_key="right-key", max_retries=0
        ) as client:
            yield client
    finally:
        await server.close()


def with_client(engine, work):
    async def go():
        async with served(engine) as client:
            return await work(client)

    return asyncio.run(go())


def whole_and_streamed(engine, **settings):
    """A reply, having checked that the stream's pieces add up to the same."""

    async def work(client):
        settings.update(model="any", messages=HELLO)
        whole = await client.chat.completions.create(**settings)
        stream = await client.chat.completions.create(
            **settings, stream=True, stream_options={"include_usage": True}
        )
        return whole, [chunk async for chunk in stream]

    whole, (*chunks, last) = with_client(engine, work)
    message, deltas = whole.choices[0].message, [chunk.choices[0].delta for chunk in chunks]
    for field in ("content", "reasoning_content"):
        assert "".join(getattr(each, field, None) or "" for each in deltas) == (
            getattr(message, field, None) or ""
        )
    assert calls_of(*deltas) == calls_of(message)
    assert (chunks[-1].choices[0].finish_reason, last.usage) == (whole.choices[0].finish_reason, whole.usage)
    return whole


def calls_of(*messages):
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    return [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5", "llama3_2", "gemma4", "gptoss"])
def test_calls_and_answers_of_each_family_and_a_forced_call(family, tokenizers):
    tokenizer, write = tokenizers(family), WRITERS[family]
    engine = Speaking(tokenizer, write("Now add.", [ADD], ""))
    (choice,) = whole_and_streamed(engine, tools=TOOLS).choices
    assert (calls_of(choice.message), choice.finish_reason, choice.message.content) == (
        [ADD],
        "tool_calls",
        None,
    )
    assert engine.prompts[0] == production(tokenizer, HELLO)

    engine.text = write("Done.", [], "Ça fait  7 €.\n\nVoilà.")
    assert whole_and_streamed(engine, tools=TOOLS).choices[0].message.content == "Ça fait  7 €.\n\nVoilà."

    def rest_of_the_call(prompt):
        call = write("", [ADD], "")
        return next(
            call[end:] for end in range(len(call), 0, -1) if prompt.endswith(call[max(0, end - 9) : end])
        )

    engine.text = rest_of_the_call
    for choice in ("required", {"type": "function", "function": {"name": "add"}}):
        assert calls_of(whole_and_streamed(engine, tools=TOOLS, tool_choice=choice).choices[0].message) == [
            ADD
        ]
        forced = engine.prompts[-1].removeprefix(engine.prompts[0])
        assert forced and ("add" in forced) == (choice != "required")


def test_stop_strings_limits_and_usage(tokenizers):
    engine = Speaking(tokenizer := tokenizers("qwen2_5"), "Go. Obs? Observation: none<|im_end|>")
    stopped = whole_and_streamed(engine, stop=["Observation:", "never"])
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == ("Go. Obs?", "stop")
    cut = whole_and_streamed(engine, max_tokens=7)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("Go. Obs", "length")
    prompt = sampled(tokenizer, production(tokenizer, HELLO, None))
    assert (cut.usage.prompt_tokens, cut.usage.completion_tokens) == (len(prompt), 7)


def test_a_broken_call_is_content_and_one_call_at_a_time_gives_the_first(tokenizers):
    engine = Speaking(tokenizers("qwen2_5"), "Look. <tool_call>{oops</tool_call> So.<|im_end|>")
    assert whole_and_streamed(engine, tools=TOOLS).choices[0].message.content == engine.text[:-10]
    engine.text = WRITERS["qwen2_5"]("", [ADD, ADD], "")
    assert (
        len(whole_and_streamed(engine, tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls)
        == 1
    )
    assert not whole_and_streamed(engine, tools=TOOLS, tool_choice="none").choices[0].message.tool_calls


def test_tokens_arrive_while_the_engine_samples_and_a_client_that_leaves_stops_it(tokenizers):
    engine = Speaking(tokenizers("qwen2_5"), "abcdefgh<|im_end|>")
    engine.pause_at = 3

    async def work(client):
        text = ""
        async with await client.chat.completions.create(model="any", messages=HELLO, stream=True) as stream:
            async for chunk in stream:
                if (text := text + chunk.choices[0].delta.content) == "abc":
                    break
        await asyncio.wait_for(engine.is_cancelled.wait(), 30)

    with_client(engine, work)
    assert engine.written == 3


def test_the_responses_route_is_the_same_chat(tokenizers):
    engine = Speaking(tokenizer := tokenizers("qwen2_5"), WRITERS["qwen2_5"]("", [ADD], "Adding."))
    settings = {"model": "any", "tools": [{"type": "function"} | tool["function"] for tool in TOOLS]}

    async def work(client):
        first = await client.responses.create(input="Hello", **settings)
        result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "7"}
        async with client.responses.stream(input=[*HELLO, *first.output, result], **settings) as stream:
            deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
            return first, deltas, await stream.get_final_response()

    first, deltas, second = with_client(engine, work)
    assert first.output_text == "".join(deltas) == second.output_text == "Adding." and len(deltas) > 1
    assert (second.output[1].name, json.loads(second.output[1].arguments)) == ADD
    call = {"function": {"name": "add", "arguments": ADD[1]}}
    turns = [
        {"role": "assistant", "content": "Adding.", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
    ]
    assert engine.prompts[1] == production(tokenizer, HELLO + turns)


def test_errors_have_openais_statuses_and_shapes(tokenizers):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    cases = [
        ({"top_p": 0.9}, 400, "unsupported_parameter", "top_p"),
        ({"n": 2}, 400, "unsupported_parameter", "`n`"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter", "response_format"),
        (
            {"messages": [{"role": "user", "content": "a" * 8000}]},
            400,
            "context_length_exceeded",
            "8000 tokens",
        ),
        ({"messages": []}, 400, None, "messages"),
        ({"messages": image}, 400, None, "must be text"),
        ({"messages": [{"role": "tool", "content": "7"}]}, 400, None, "no tool call"),
        ({"max_tokens": 0}, 400, None, "max_tokens"),
        ({"tool_choice": "required"}, 400, None, "tool_choice"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "invalid_api_key", "token"),
        ({"top_p": 1, "frequency_penalty": 0}, 503, None, "out of memory"),
    ]

    async def work(client):
        for settings, status, code, words in cases:
            with pytest.raises(openai.APIStatusError) as caught:
                await client.chat.completions.create(**{"model": "any", "messages": HELLO} | settings)
            assert (caught.value.status_code, caught.value.code) == (
                status,
                code,
            ) and words in caught.value.message
        with pytest.raises(openai.APIError, match="out of memory"):
            [_ async for _ in await client.chat.completions.create(model="any", messages=HELLO, stream=True)]
        async with httpx.AsyncClient(headers=client.auth_headers, trust_env=False) as raw:
            for body in (b"{", b"[]", b'{"messages": NaN}', b"[" * 100_000):
                assert (await raw.post(f"{client.base_url}chat/completions", content=body)).status_code == 400

    with_client(Speaking(tokenizers("qwen2_5"), "It never ends"), work)
