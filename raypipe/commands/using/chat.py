"""Serves an agent through OpenAI's chat completions API."""

import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from fastapi import FastAPI, Response
from pydantic import BaseModel, Field

from raypipe.commands.using.answering import Answer
from raypipe.commands.using.questions import MAX_CHARACTERS, check_question
from raypipe.data.records import whole_characters
from raypipe.tasks.endpoint.api import error_response, openai_api
from raypipe.util.errors import InputError, Outage, RunError
from raypipe.util.http_server import json_response

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class _Part(BaseModel):
    type: str
    text: str | None = None


class _Message(BaseModel):
    role: str
    content: str | list[_Part] | None = None


class _Chat(BaseModel):
    messages: list[_Message]
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    n: Literal[1] | None = None
    stream: bool | None = None


def chat_api(
    answer: Callable[..., Awaitable[Answer]], name: str, key: str = "", takes_conversations: bool = False
) -> FastAPI:
    """Return the HTTP app. `key` is a bearer token.

    `answer` takes a question, a temperature and a seed, and with `takes_conversations` the earlier messages.
    """
    api = openai_api("raypipe agent", name, key)

    @api.post("/v1/chat/completions")
    async def complete(chat: _Chat) -> Response:
        seed = secrets.randbits(63) if chat.seed is None else chat.seed
        temperature = chat.temperature or 0.0
        try:
            question, more = _question(chat), [_earlier(chat)] if takes_conversations else []
            # Treat a tiny temperature as greedy: it could overflow the logits, and picks the same token.
            given = await answer(question, temperature if temperature > 1e-4 else 0.0, seed, *more)
        except InputError as error:
            return error_response(400, str(error))
        except (Outage, RunError) as error:
            return error_response(503, str(error))
        return _reply(given, name, bool(chat.stream))

    return api


def _question(chat: _Chat) -> str:
    """Return the last user message."""
    if not (asked := [message.content or "" for message in chat.messages if message.role == "user"]):
        raise InputError("There is no message with the role `user`.")
    if isinstance(last := asked[-1], str):
        return check_question(last)
    if other := next((part.type for part in last if part.type != "text"), None):
        raise InputError(
            f"The agent reads only text, and the last user message has a part of type {other:.40}."
        )
    return check_question("\n".join(part.text or "" for part in last))


def _earlier(chat: _Chat) -> list[dict[str, str]]:
    """Return the text of the messages before the last user message. The client's own tools are left out."""
    last = max(index for index, message in enumerate(chat.messages) if message.role == "user")
    earlier = []
    for message in chat.messages[:last]:
        content = message.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content if part.text)
        if text and message.role in _ROLES:
            earlier.append({"role": _ROLES[message.role], "content": whole_characters(text)})
    if sum(len(message["content"]) for message in earlier) > MAX_CHARACTERS:
        raise InputError(f"The earlier messages may have at most {MAX_CHARACTERS:,} characters in all.")
    return earlier


def _reply(given: Answer, name: str, is_streamed: bool) -> Response:
    """Return a chat completion. A streamed reply comes as a single chunk."""
    reasoning = "".join(step["wrote"] + step["given"] for step in given.steps)
    message = {"role": "assistant", "content": given.answer or "", "reasoning_content": reasoning}
    # A stream always ends with `stop`, since the `stream()` helper of OpenAI's client raises on `length`.
    choice = {"index": 0, "finish_reason": "length" if given.answer is None and not is_streamed else "stop"}
    usage = {"prompt_tokens": given.read_tokens, "completion_tokens": given.written_tokens}
    reply = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": name,
        "usage": usage | {"total_tokens": sum(usage.values())},
        "steps": given.steps,
        "reward": given.reward,
    }
    if not is_streamed:
        return json_response(
            reply | {"object": "chat.completion", "choices": [choice | {"message": message}]}
        )
    chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return Response(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
