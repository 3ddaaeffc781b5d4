"""Turns a call of the endpoint into the tokens of a prompt, and the sampled tokens into its reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from raypipe.config.env import EnvConfig
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.engine import Completion, Request
from raypipe.tasks.conversation.conversation import PROBE, Conversation
from raypipe.tasks.endpoint.calls import ChatReply, ChatRequest, Refusal
from raypipe.util.errors import InputError

TOO_LONG = "context_length_exceeded"
_MAX_CHARACTERS_PER_TOKEN = 64  # A longer prompt is refused without being encoded.


@dataclass(frozen=True)
class Prompt:
    """A call as the model reads it."""

    asked: ChatRequest
    conversation: Conversation
    rendered: list[int]  # as the template writes it
    ids: list[int]  # the same, but with the model's earlier turns as they were sampled, and then `forced`
    forced: list[int]  # the opening of a call that `tool_choice` demands. It is read, and so not trained.
    max_tokens: int

    def request(self, temperature: float, seed: int) -> Request:
        stop = (*self.conversation.stop, *self.asked.stop)
        return Request(self.ids, self.max_tokens, temperature, seed, stop)

    def reply(self, completion: Completion, number: int) -> ChatReply:
        """Read what was sampled. `number` makes the ids of its calls differ from those of other replies."""
        is_cut = completion.finish_reason == "length"
        before = self.ids[: len(self.ids) - len(self.forced)]
        stop = self.asked.stop if completion.finish_reason == "stop" else ()
        turn = self.conversation.parse(before, self.forced + completion.ids, number, is_cut, stop)
        message = turn.message
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": calls if self.asked.parallel_calls else calls[:1]}
        # An agent may ask for only the first few tokens, which is no fault of the model's.
        is_cut_on_purpose = is_cut and self.max_tokens == self.asked.max_tokens and not turn.calls
        reason = "length" if is_cut else "tool_calls" if calls else "stop"
        counts = len(self.ids), len(completion.ids)
        return ChatReply(message, reason, *counts, turn.well_formed or is_cut_on_purpose)


class Renderer:
    """Makes prompts with the model's chat template, within a recipe's limits."""

    def __init__(self, config: EnvConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._conversation = lru_cache(maxsize=256)(self._conversation_with)

    def prompt(self, asked: ChatRequest, earlier: Sequence[tuple[Prompt, list[int]]] = ()) -> Prompt:
        """Return a call's prompt. `earlier` has the prompts and actions of the calls that it may continue.

        Raise Refusal if the call does not fit, and InputError if it has tools and the template has none.
        """
        conversation, context = self._conversation(json.dumps(asked.tools)), self._config.max_context_tokens
        if sum(len(message["content"]) for message in asked.messages) > context * _MAX_CHARACTERS_PER_TOKEN:
            raise _too_long(context, "many more")
        try:
            ids = rendered = conversation.encode(asked.messages)
        except InputError as error:
            raise Refusal(str(error), param="messages") from None
        for prompt, action in reversed(earlier):
            start = prompt.asked.messages
            if len(start) < len(asked.messages) and start == asked.messages[: len(start)]:
                suffix = conversation.suffix(prompt.rendered, prompt.forced + action, rendered)
                if suffix is not None:
                    ids = prompt.ids + action + suffix
                    break
        forced = [] if asked.forced_tool is None else conversation.opening_of_call(asked.forced_tool)
        max_tokens = min(asked.max_tokens or context, self._config.max_action_tokens)
        if (needed := len(ids) + len(forced) + max_tokens) > context:
            raise _too_long(context, f"{needed}, with {max_tokens} for the reply")
        return Prompt(asked, conversation, rendered, ids + forced, forced, max_tokens)

    def _conversation_with(self, tools: str) -> Conversation:
        conversation = Conversation(self._config, self._tokenizer, json.loads(tools))
        if conversation.tools:
            Conversation(self._config, self._tokenizer, [PROBE]).check_calls(must_list_tools=False)
        return conversation


def _too_long(context: int, needed: str) -> Refusal:
    # Frameworks recognise this error by its first words, and then shorten their history.
    cause = f"This model's maximum context length is {context} tokens (env.max_context_tokens)."
    return Refusal(f"{cause} The call needs {needed}.", TOO_LONG, "messages")
