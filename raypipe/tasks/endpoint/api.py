"""The endpoint's HTTP routes."""

import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from types import ModuleType
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from raypipe.data.records import whole_characters
from raypipe.tasks.endpoint import chat_format, responses_format
from raypipe.tasks.endpoint.calls import ChatReply, ChatRequest, Delta, Events, Model, Refusal
from raypipe.util.http_server import json_response, new_api
from raypipe.util.secrets import mask_keys, redact


def endpoint_api(
    model_for: Callable[[str], Model],
    name: str,
    key: str = "",
    on_refusal: Callable[[Refusal], None] = lambda refusal: None,
) -> FastAPI:
    """Return the HTTP app. `model_for` takes a call's bearer token, and raises Refusal for a wrong one."""
    api = openai_api("raypipe model", name, key)

    async def answer(request: Request, wire: ModuleType) -> Response:
        token = request.headers.get("authorization", "").partition(" ")[2].strip()
        try:
            model = model_for(token)
            content = await request.body()  # A short token may be an ordinary word.
            body, asked = _read(content.replace(token.encode(), b"***") if len(token) > 32 else content, wire)
            events = model(asked, is_streamed := bool(body.get("stream")))
            first = await anext(events)  # Until now, an error can still have its own status.
        except Refusal as refusal:
            on_refusal(refusal)
            return json_response(_error(refusal), refusal.status)
        if is_streamed:
            chunks = wire.stream(_with_all_text(first, events), name, body)
            return StreamingResponse(_with_any_error(chunks), media_type="text/event-stream")
        await events.aclose()
        return json_response(wire.write(first, name))

    @api.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, chat_format)

    @api.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await answer(request, responses_format)

    return api


def openai_api(title: str, name: str, key: str) -> FastAPI:
    """Return an app with OpenAI's errors, which lists one model and says that it is healthy."""
    api, started = new_api(title, key, error_response), int(time.time())

    @api.get("/health")
    async def health() -> Response:
        return json_response({"status": "healthy"})

    @api.get("/v1/models")
    async def models() -> Response:
        model = {"id": name, "object": "model", "created": started, "owned_by": "raypipe"}
        return json_response({"object": "list", "data": [model]})

    return api


def error_response(status: int, cause: Any) -> Response:
    """Return an error in OpenAI's format. `cause` is a message, or a list of validation errors."""
    if not isinstance(cause, str):
        status, cause = 400, _in_words(cause)  # OpenAI's status for an invalid request; FastAPI's is 422.
    return json_response(
        _error(Refusal(cause, "invalid_api_key" if status == 401 else None, None, status)), status
    )


def _error(refusal: Refusal) -> dict[str, Any]:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": redact(str(refusal)), "type": kind, "param": refusal.param, "code": refusal.code}
    }


def _in_words(errors: list[Any]) -> str:
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors[:20])


def _read(content: bytes, wire: ModuleType) -> tuple[dict[str, Any], ChatRequest]:
    try:
        # The model's prompts are stored, so they hold no key and no half of a character.
        text = json.dumps(json.loads(content), ensure_ascii=False, allow_nan=False)
        if not isinstance(body := json.loads(mask_keys(whole_characters(text))), dict):
            raise ValueError("it must be a JSON object")
        return body, wire.read(body)
    except ValidationError as error:
        raise Refusal(_in_words(error.errors())) from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request cannot be read: {error}.") from None


async def _with_all_text(event: Delta | ChatReply, later: Events) -> Events:
    """Yield the events, with deltas for whatever text of the reply no delta has carried."""
    sent = {"reasoning_content": "", "content": ""}
    async with aclosing(later):
        while isinstance(event, Delta):
            sent[event.field] += event.text
            yield event
            event = await anext(later)
    for field, start in sent.items():
        if (whole := event.message.get(field, "")).startswith(start) and whole != start:
            yield Delta(field, whole.removeprefix(start))
    yield event


async def _with_any_error(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield chunk
    except Refusal as refusal:
        yield f"data: {json.dumps(_error(refusal))}\n\n"
