"""A call of the endpoint and its reply, apart from the format in which they travel."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from raypipe.tasks.conversation.syntaxes import Message

REQUIRED = ""  # as `ChatRequest.forced_tool`: the reply must call a tool, whichever the model chooses


class Refusal(Exception):
    """A call that gets an error in place of a reply. `code` and `param` are as in OpenAI's errors."""

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code, self.param, self.status = code, param, status


@dataclass(frozen=True)
class ChatRequest:
    """What a client asks of the model."""

    messages: list[Message]  # as `plain_messages` gives them
    tools: list[dict[str, Any]] = field(default_factory=list)
    forced_tool: str | None = None  # the name of the tool that the reply must call, or REQUIRED
    parallel_calls: bool = True
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    # Training follows neither of these, so a replay does not compare them.
    temperature: float = field(default=0.0, compare=False)
    seed: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Delta:
    """A piece of a reply that is still being written."""

    field: str  # `content` or `reasoning_content`
    text: str


@dataclass(frozen=True)
class ChatReply:
    """The model's whole reply."""

    message: Message  # with each call's arguments as an object
    finish_reason: str  # "stop", "tool_calls" or "length"
    prompt_tokens: int
    completion_tokens: int
    well_formed: bool


Events = AsyncGenerator[Delta | ChatReply, None]  # any number of deltas, and then the reply
Model = Callable[[ChatRequest, bool], Events]  # Its second argument says whether the client streams.
