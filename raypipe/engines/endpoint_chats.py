"""Converts between the neutral template's tokens and the requests and replies of Chat Completions."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any

from raypipe.models.neutral_template import CALL_END, CALL_START, TOKENS
from raypipe.models.tokenizer import Tokenizer

Message = dict[str, Any]

_FENCE = "```"
_CALL_NAME = re.compile(r'"name":\s*"([^"]+)"')


@dataclass
class Chat:
    """What a prompt holds. `opening` is the text with which it has already begun the assistant's turn."""

    messages: list[Message]
    functions: list[dict[str, Any]] = field(default_factory=list)
    opening: str = ""

    @property
    def forces_a_call(self) -> bool:
        return bool(self.functions) and self.opening.startswith(CALL_START)

    def request(self) -> dict[str, Any]:
        """Return the fields of a request. An endpoint cannot continue a turn, so it is told how to begin."""
        fields: dict[str, Any] = {"messages": self.messages}
        if self.functions:
            fields["tools"] = [{"type": "function", "function": each} for each in self.functions]
        if self.forces_a_call:
            name = _CALL_NAME.search(self.opening)
            choice = {"type": "function", "function": {"name": name[1]}} if name else "required"
            return fields | {"tool_choice": choice}
        if self.opening:
            *earlier, last = self.messages
            content = f"{last['content']}\n\nBegin your reply with:\n{self.opening}"
            fields["messages"] = [*earlier, last | {"content": content}]
        return fields

    def after_opening(self, text: str) -> str:
        """Return a reply's text as the continuation of `opening`, which the reply may or may not repeat."""
        if self.opening in text:
            return text.split(self.opening, 1)[1] if self.opening else text
        if self.opening.startswith(_FENCE) and text.count(_FENCE) > 1:  # Its block has another tag, or none.
            return text.partition(_FENCE)[2].partition("\n")[2]
        return text


class ChatReader:
    """Reads prompts back as chats.

    Some tasks put actions and observations inside one message, with no token between them. So the reader
    remembers where each action was, and makes alternating turns of them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        self._start, self.end = tokenizer.pretrained.convert_tokens_to_ids(list(TOKENS))
        self._action_starts: dict[int, int] = {}  # by the hash of all the tokens up to an action's end

    def remember(self, prompt_ids: list[int], action_ids: list[int]) -> None:
        self._action_starts[_prefix_hashes(prompt_ids + action_ids)[-1]] = len(prompt_ids)

    def read(self, ids: list[int]) -> Chat:
        starts = [index for index, token in enumerate(ids) if token == self._start]
        turns = [self._turn(ids[start + 1 : ids.index(self.end, start)]) for start in starts[:-1]]
        functions = json.loads(turns.pop(0)["content"]) if turns[0]["role"] == "tools" else []
        actions = [
            (start, end)
            for end, prefix in enumerate(_prefix_hashes(ids), 1)
            if (start := self._action_starts.get(prefix, 0)) > starts[-1]
        ]
        if not actions:
            opening = self._turn(ids[starts[-1] + 1 :])["content"]
            return Chat(_with_calls(turns), functions, opening.lstrip())  # SentencePiece adds a space.
        for (start, end), following in zip(actions, [*(each for each, _ in actions[1:]), None], strict=True):
            action = self._decode([token for token in ids[start:end] if token != self.end])
            observation = self._decode(ids[end:following]).strip("\n")
            turns.append({"role": "assistant", "content": action})
            turns.append({"role": "user", "content": observation or "(nothing)"})  # Some refuse an empty one.
        return Chat(_with_calls(turns), functions)

    def _turn(self, ids: list[int]) -> Message:
        role, _, content = self._decode(ids).partition("\n")
        return {"role": role.strip(), "content": content}


def call_text(function: dict[str, Any]) -> str:
    """Return an endpoint's call as the template writes one. Arguments that are not JSON stay as they are."""
    arguments: Any = function.get("arguments") or {}
    with suppress(ValueError):
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        arguments = json.dumps(parsed, ensure_ascii=False, separators=(",", ":"))
    arguments = arguments.replace(CALL_END, CALL_END.replace("/", "\\/"))  # It would end the call.
    name = json.dumps(function["name"], ensure_ascii=False)
    return f'{CALL_START}{{"name":{name},"arguments":{arguments}}}{CALL_END}'


def _prefix_hashes(ids: Sequence[int]) -> list[int]:
    return list(accumulate(ids, lambda so_far, token: hash((so_far, token)), initial=0))[1:]


def _with_calls(turns: list[Message]) -> list[Message]:
    """Return the turns with native tool calls. A call that got no result stays text, as endpoints require."""
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, turn in enumerate(turns):
        if turn["role"] == "tool":
            messages.append(turn | ({"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}))
            continue
        results = len([*takewhile(lambda each: each["role"] == "tool", turns[index + 1 :])])
        calls = _calls_in(turn["content"])[-results:] if results else []
        if calls and len(calls) == results:
            unanswered = [f"call{index:03}{number:02}" for number in range(results)]
            entries = [
                {"id": call_id, "type": "function", "function": function}
                for call_id, (_, function) in zip(unanswered, calls, strict=True)
            ]
            turn = turn | {"content": turn["content"][: calls[0][0]] or None, "tool_calls": entries}
        messages.append(turn)
    return messages


def _calls_in(text: str) -> list[tuple[int, dict[str, str]]]:
    """Return each call in an assistant's text, with the place where it starts."""
    calls, position = [], 0
    while (start := text.find(CALL_START, position)) >= 0:
        position = start + len(CALL_START)
        with suppress(ValueError, LookupError, TypeError):
            call, position = json.JSONDecoder().raw_decode(text, position)
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            calls.append((start, {"name": call["name"], "arguments": arguments}))
    return calls
