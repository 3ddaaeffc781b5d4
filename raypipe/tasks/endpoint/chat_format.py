"""The format of OpenAI's Chat Completions API."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from raypipe.tasks.conversation.syntaxes import Message, with_json_arguments
from raypipe.tasks.conversation.transcripts import plain_messages, plain_tool
from raypipe.tasks.endpoint.calls import REQUIRED, ChatReply, ChatRequest, Delta, Events, Refusal

UNSUPPORTED = "unsupported_parameter"
# The settings that the sampler does not follow, each with the values at which it has no effect.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "n": (1,),
    "logprobs": (False,),
    "functions": ([],),
}


class _Body(BaseModel):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    stop: str | list[str] | None = Field(None, max_length=256)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None


def read(body: dict[str, Any]) -> ChatRequest:
    """Return the request in a call's body. Raise Refusal or ValueError if it cannot be followed."""
    for name, neutral in _NEUTRAL.items():
        if body.get(name) not in (None, *neutral):
            raise Refusal(f"raypipe's sampler cannot follow `{name}`. Leave it out.", UNSUPPORTED, name)
    given = _Body.model_validate(body)
    tools = [plain_tool(tool) for tool in given.tools or () if given.tool_choice != "none"]
    stop = [given.stop] if isinstance(given.stop, str) else given.stop or []
    return ChatRequest(
        plain_messages(given.messages),
        tools,
        _forced_tool(given.tool_choice, [tool["function"]["name"] for tool in tools]),
        given.parallel_tool_calls is not False,
        tuple(filter(None, stop)),
        given.max_completion_tokens or given.max_tokens,
        given.temperature or 0.0,
        given.seed,
    )


def _forced_tool(choice: str | dict[str, Any] | None, names: list[str]) -> str | None:
    if choice in (None, "auto", "none"):
        return None
    if choice == "required" and names:
        return REQUIRED
    if isinstance(choice, dict) and (name := plain_tool(choice)["function"]["name"]) in names:
        return str(name)
    raise Refusal("`tool_choice` asks for a tool that `tools` does not list.", param="tool_choice")


def write(reply: ChatReply, model: str) -> dict[str, Any]:
    """Return the body of a reply that is not streamed."""
    message = reply.message | _calls(reply.message)
    if "tool_calls" in message:
        message["content"] = message["content"] or None
    choice = {"index": 0, "message": message, "finish_reason": reply.finish_reason, "logprobs": None}
    return _head("chat.completion", model) | {"choices": [choice], "usage": _usage(reply)}


async def stream(events: Events, model: str, body: dict[str, Any]) -> AsyncIterator[str]:
    """Yield a reply as server-sent events."""
    head = _head("chat.completion.chunk", model)

    def chunk(delta: Message, finish_reason: str | None = None) -> str:
        return _event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    async for event in events:
        if isinstance(event, Delta):
            yield chunk({event.field: event.text})
            continue
        for index, call in enumerate(_calls(event.message).get("tool_calls", ())):
            yield chunk({"tool_calls": [call | {"index": index}]})
        yield chunk({}, event.finish_reason)
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            yield _event(head | {"choices": [], "usage": _usage(event)})
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _head(kind: str, model: str) -> dict[str, Any]:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def _calls(message: Message) -> Message:
    """Return a message's `tool_calls`, if it has any, with their arguments as JSON text."""
    return (
        {"tool_calls": [*map(with_json_arguments, message["tool_calls"])]} if "tool_calls" in message else {}
    )


def _usage(reply: ChatReply) -> dict[str, int]:
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return usage | {"total_tokens": sum(usage.values())}
