"""The format of OpenAI's Responses API, as far as it is a stateless chat with function calls.

The OpenAI Agents SDK uses it unless it is told otherwise.
"""

import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from pydantic import BaseModel

from raypipe.tasks.conversation.syntaxes import Message, with_json_arguments
from raypipe.tasks.endpoint import chat_format
from raypipe.tasks.endpoint.calls import ChatReply, ChatRequest, Delta, Events, Refusal

_STORED = ("previous_response_id", "conversation", "prompt", "background")


class _Body(BaseModel):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    text: dict[str, Any] | None = None


def read(body: dict[str, Any]) -> ChatRequest:
    """Return the request in a call's body. Raise Refusal or ValueError if it cannot be followed."""
    if name := next(filter(body.get, _STORED), None):
        cause = f"raypipe stores nothing between calls, so it cannot follow `{name}`. Send the whole input."
        raise Refusal(cause, chat_format.UNSUPPORTED, name)
    given = _Body.model_validate(body)
    if any(tool.get("type") != "function" for tool in given.tools or ()):
        raise Refusal("raypipe hosts no tools: each must be a function.", chat_format.UNSUPPORTED, "tools")
    items = [{"role": "user", "content": given.input}] if isinstance(given.input, str) else given.input
    system = [{"role": "system", "content": given.instructions}] if given.instructions else []
    as_chat = {
        "messages": system + _messages(items),
        "tools": [{key: tool[key] for key in tool if key != "type"} for tool in given.tools or ()],
        "max_tokens": body.get("max_output_tokens"),
        "response_format": (given.text or {}).get("format"),
    }
    return chat_format.read(body | as_chat)


def _messages(items: list[dict[str, Any]]) -> list[Message]:
    messages: list[Message] = []
    for item in items:
        match item.get("type", "message"):
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                messages[-1].setdefault("tool_calls", []).append(item | {"id": item.get("call_id")})
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool"} | result)
            case other if other != "reasoning":
                raise ValueError(f"an input item of type {other!s:.40} cannot be read")
    return messages


def write(reply: ChatReply, model: str) -> dict[str, Any]:
    """Return the body of a reply that is not streamed. It leaves out any reasoning."""
    return _finished(_begun(model), reply)


async def stream(events: Events, model: str, body: dict[str, Any]) -> AsyncIterator[str]:
    """Yield a reply as server-sent events."""
    response, numbers, has_text = _begun(model), itertools.count(), False
    text_place = {"item_id": _message(response)["id"], "output_index": 0, "content_index": 0}

    def event(kind: str, **data: Any) -> str:
        data |= {"type": f"response.{kind}", "sequence_number": next(numbers)}
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"

    yield event("created", response=response)
    async for each in events:
        if isinstance(each, ChatReply):
            response = _finished(response, each)
        elif isinstance(each, Delta) and each.field == "content":
            if not has_text:
                has_text = True
                yield event("output_item.added", output_index=0, item=_message(response))
                yield event("content_part.added", **text_place, part=_text(""))
            yield event("output_text.delta", **text_place, delta=each.text, logprobs=[])
    for index, item in enumerate(response["output"]):
        if item["type"] == "function_call":
            place = {"item_id": item["id"], "output_index": index}
            yield event("output_item.added", output_index=index, item=item | {"arguments": ""})
            yield event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield event(
                "function_call_arguments.done", **place, arguments=item["arguments"], name=item["name"]
            )
        elif has_text:
            yield event("output_text.done", **text_place, text=item["content"][0]["text"], logprobs=[])
            yield event("content_part.done", **text_place, part=item["content"][0])
        yield event("output_item.done", output_index=index, item=item)
    yield event(response["status"], response=response)


def _begun(model: str) -> dict[str, Any]:
    head = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
    required = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return head | required | {"model": model, "status": "in_progress", "output": []}


def _finished(response: dict[str, Any], reply: ChatReply) -> dict[str, Any]:
    text, is_cut = reply.message["content"], reply.finish_reason == "length"
    calls = [
        {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], "status": "completed"}
        | with_json_arguments(call)["function"]
        for call in reply.message.get("tool_calls", ())
    ]
    said = _message(response) | {"content": [_text(text)], "status": "completed"}
    return response | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [said, *calls] if text or not calls else calls,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _message(response: dict[str, Any]) -> dict[str, Any]:
    name = response["id"].replace("resp", "msg")
    return {"type": "message", "id": name, "role": "assistant", "status": "in_progress", "content": []}


def _text(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}
