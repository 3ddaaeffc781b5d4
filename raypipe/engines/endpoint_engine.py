"""An engine whose tokens come from an OpenAI-compatible endpoint. It can be evaluated, but not trained."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from raypipe.config.roles import ENDPOINT_KEY, EndpointConfig
from raypipe.data.records import whole_characters
from raypipe.engines.endpoint_chats import Chat, ChatReader, call_text
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.engine import Buckets, Completion, Probe, Request
from raypipe.util.chat_client import ChatClient, RefusedParameter
from raypipe.util.chat_replies import Transient, text_in
from raypipe.util.errors import InputError, Outage, RunError
from raypipe.util.retries import retrying
from raypipe.util.secrets import mask_keys

_ATTEMPTS = 8
# The job ends when no reply has come for this long, or when a Retry-After asks for a longer pause.
_GIVE_UP_S = 600
_MIN_FAILURES_TO_GIVE_UP = 8  # Otherwise one question that always times out would look like an outage.
_TRIAL = {"messages": [{"role": "user", "content": "Say OK."}]}
_TRIAL_ATTEMPTS = 2
# A request's cap on tokens only bounds the cost of a reply that runs on. It is well above the recipe's limit,
# since the endpoint counts with another tokenizer.
_CAP_FACTOR, _CAP_MARGIN = 2, 32
_OWN_CAPS = {"max_tokens", "max_completion_tokens"}
# The normal values of `finish_reason`, in the spellings of several providers.
_FINISHED = {"stop", "eos", "eos_token", "end_turn", "stop_sequence"}
_CALLED = {"tool_calls", "function_call", "tool_use"}
_CUT = {"length", "model_length", "max_tokens"}


@dataclass(frozen=True)
class _Reply:
    text: str
    calls: str  # as the template writes them
    is_cut: bool  # by a limit of the endpoint or of the request


class _Endpoint:
    """Asks the endpoint's model, and leaves out any sampling parameter that it refuses."""

    def __init__(self, config: EndpointConfig) -> None:
        self._config = config
        self.client = ChatClient(
            "endpoint",
            "model.endpoint",
            config.url,
            config.key_variable,
            ENDPOINT_KEY,
            config.timeout_s,
            _GIVE_UP_S,
        )
        self.unsent = {"max_tokens"} if config.options.keys() & _OWN_CAPS else set()
        self._failures, self._failing_since = 0, 0.0

    def warnings(self) -> list[str]:
        warning = f"The endpoint refuses a temperature, so {self._config.model} samples at its own default."
        return [warning] if "temperature" in self.unsent else []

    async def ask(self, fields: dict[str, Any], temperature: float, max_tokens: int, attempts: int) -> _Reply:
        sampling = {"temperature": temperature, "max_tokens": _CAP_FACTOR * max_tokens + _CAP_MARGIN}
        try:
            reply: _Reply = await retrying(attempts, Transient)(self._ask, fields, sampling)
        except Transient as error:
            now = time.monotonic()
            self._failures += 1
            if self._failures == 1:
                self._failing_since = now
            if self._failures >= _MIN_FAILURES_TO_GIVE_UP and now - self._failing_since >= _GIVE_UP_S:
                raise RunError(f"No reply has come for {_GIVE_UP_S} s: {error}.") from None
            raise
        self._failures = 0
        return reply

    async def _ask(self, fields: dict[str, Any], sampling: dict[str, float]) -> _Reply:
        options = self._config.options
        sent = {name: value for name, value in sampling.items() if name not in {*self.unsent, *options}}
        body = {"model": self._config.model} | fields | sent | options
        try:
            response = await self.client.ask({k: v for k, v in body.items() if v is not None}, list(sent))
        except RefusedParameter as error:
            self.unsent.add(error.parameter)
            return await self._ask(fields, sampling)
        return _reply_in(response)


class EndpointEngine:
    """An engine that reads each prompt back as a chat, sends it, and encodes the reply.

    The tokenizer must have the neutral template. Stop strings and the limit on tokens are applied here, since
    an endpoint neither returns the stop string nor counts as this tokenizer does. Log-probabilities are 0.
    """

    version = 0
    paused_s = 0.0

    def __init__(self, config: EndpointConfig, tokenizer: Tokenizer) -> None:
        self._endpoint, self._tokenizer, self._reader = _Endpoint(config), tokenizer, ChatReader(tokenizer)
        self._closing: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        """Return the endpoint's next turn. Raise Outage if it gives none, which is not a wrong answer."""
        try:
            completion = await self._complete(request)
        except InputError as error:  # The agent loop would take it for a broken engine, and restart that.
            raise RunError(str(error)) from None
        self._reader.remember(request.prompt_ids, completion.ids)
        return completion

    async def update_weights(self, version: int, buckets: Buckets, probe: Probe | None = None) -> None:
        raise RunError("A model behind an endpoint takes no weights.")

    def warnings(self) -> list[str]:
        """Return how the endpoint has departed from the recipe so far."""
        return self._endpoint.warnings()

    def close(self) -> None:
        self._closing = asyncio.create_task(self._endpoint.client.close())

    async def _complete(self, request: Request) -> Completion:
        chat, endpoint = self._reader.read(request.prompt_ids), self._endpoint
        is_capped = "max_tokens" not in endpoint.unsent
        reply = await endpoint.ask(chat.request(), request.temperature, request.max_tokens, _ATTEMPTS)
        ids, finish_reason = self._encode(chat, reply, request.stop)
        if len(ids) > request.max_tokens:
            ids, finish_reason = ids[: request.max_tokens], "length"
        if finish_reason == "length" and len(ids) < request.max_tokens:
            if not is_capped:
                raise Outage("the endpoint cut its reply short, before env.max_action_tokens was reached")
            endpoint.unsent.add("max_tokens")  # The model has spent the cap on hidden reasoning.
            return await self._complete(request)
        return Completion(ids, [0.0] * len(ids), [self.version] * len(ids), finish_reason)

    def _encode(self, chat: Chat, reply: _Reply, stop: Sequence[str]) -> tuple[list[int], str]:
        """Return the tokens with which a reply continues its prompt, and why they end."""
        encode = self._tokenizer.encode
        if chat.forces_a_call:
            if not (reply.calls.startswith(chat.opening) or reply.is_cut):
                raise Outage("the endpoint did not make the tool call that it was told to make")
            # Without the line break, SentencePiece would put a space in the middle of the call.
            ids = encode("\n" + reply.calls.removeprefix(chat.opening))[len(encode("\n")) :]
        else:
            text = chat.after_opening(reply.text)
            if ends := [text.index(each) + len(each) for each in stop if each and each in text]:
                return encode(text[: min(ends)]), "stop"
            ids = encode(text + reply.calls)
        return (ids, "length") if reply.is_cut else ([*ids, self._reader.end], "eos")


async def try_endpoint(config: EndpointConfig) -> list[str]:
    """Send one harmless message, and return any warnings. Raise InputError or RunError if that fails."""
    endpoint = _Endpoint(config)
    try:
        await endpoint.ask(_TRIAL, 0, 1, _TRIAL_ATTEMPTS)
    except Outage as error:
        kind = RunError if isinstance(error, Transient) else InputError
        raise kind(f"On a trial message, {error}. {endpoint.client.what_to_check}") from None
    finally:
        await endpoint.client.close()
    return endpoint.warnings()


def _reply_in(response: httpx.Response) -> _Reply:
    """Return the message of a chat completion. Raise Outage if it is missing, broken off or a refusal."""
    try:
        choice = response.json()["choices"][0]
        message, ending = choice["message"], (choice.get("finish_reason") or "").lower()
        calls = "".join(call_text(call["function"]) for call in message.get("tool_calls") or [])
        text, calls = (mask_keys(whole_characters(each)) for each in (text_in(message), calls))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Transient("the endpoint's reply was not a chat completion") from None
    if message.get("refusal") or ending in ("content_filter", "refusal"):
        raise Outage("the endpoint's model or its moderation refused to answer")
    if not (ending in _FINISHED | _CUT or (ending in _CALLED and calls) or (not ending and (text or calls))):
        raise Transient(f"the endpoint's reply ended abnormally, with finish_reason {ending or 'null':.60}")
    return _Reply(text, calls, ending in _CUT)
