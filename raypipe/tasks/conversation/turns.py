"""Reads what the model wrote in one turn as a chat message, with its tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raypipe.models.tokenizer import Tokenizer
from raypipe.tasks.conversation.syntaxes import Message, syntax_of

_REASONING = ("reasoning_content", "reasoning", "thinking")  # its names in models' own response templates


@dataclass(frozen=True)
class Call:
    """A tool call that the model wrote. If it cannot be read, it has only an `error`, for the model."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None


@dataclass(frozen=True)
class Turn:
    """One message of the assistant."""

    message: Message  # in OpenAI's format, with each call's arguments as an object
    text: str = ""  # the content, without any reasoning
    calls: tuple[Call, ...] = ()
    well_formed: bool = True  # whether it ended by itself, and holds some text or calls that can be read


def tool_call(call_id: str, name: str, arguments: dict[str, Any]) -> Message:
    """Return an entry of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class TurnParser:
    """Parses turns with the model's own response template, or else with the one for its chat template."""

    def __init__(self, tokenizer: Tokenizer, tools: list[dict[str, Any]]) -> None:
        self._pretrained, self._tools = tokenizer.pretrained, tools
        template = str(self._pretrained.chat_template)
        self.syntax = syntax_of(template)
        self._takes_reasoning = bool(re.search("think|reasoning", template))
        self._schema = self._pretrained.response_template or self.syntax.response_template()
        fields = dict(self._schema["fields"])
        calls_field = fields.pop("tool_calls", None)
        self._calls_field = calls_field if tools else None
        self._without_calls = self._schema | {"fields": fields}

    def parse(self, prompt: str, text: str, ending: str, number: int, is_cut: bool) -> Turn:
        """Read turn `number`. `ending` is the token that ended it, and `text` is what came before that."""
        calls: tuple[Call, ...] = ()
        try:
            parsed = self._parse(text, self._schema if self._calls_field else self._without_calls, prompt)
            calls = self._calls_in(parsed, text + ending)
            if calls and is_cut:
                raise ValueError("the turn may have had more calls")
        except (ValueError, KeyError, RecursionError):
            # As a server does, keep the text that could not be read as the message's content.
            parsed = self._parse(text, self._without_calls, prompt)
            parsed["content"] = parsed["content"] or text
            cause = "it was cut off at the length limit" if is_cut else "its syntax is wrong"
            calls = (Call("", {}, f"Your tool call could not be read: {cause}. No tool was run."),)

        reasoning, content = parsed["reasoning_content"], parsed["content"]
        message: Message = {"role": "assistant", "content": content.strip()}
        if not self._takes_reasoning and reasoning:  # To such a template, a thought is just more content.
            message["content"] = f"{reasoning.join(self.syntax.thought)}{content}".strip()
        elif reasoning.strip():
            message["reasoning_content"] = reasoning.strip()
        is_readable = not any(call.error for call in calls)
        if calls and is_readable:
            message["tool_calls"] = [
                tool_call(f"call{number:03}{index:02}", call.name, call.arguments)
                for index, call in enumerate(calls)
            ]
        well_formed = is_readable and not is_cut and bool(calls or content.strip())
        return Turn(message, content.strip(), calls, well_formed)

    def streaming(self, prompt: str) -> Callable[[str], list[tuple[str, str]]]:
        """Return a function that is fed a turn in pieces, and returns its new content and reasoning by field.

        It falls silent at the first tool call, since what follows depends on whether that can be read.
        """
        schema = self._schema if self._calls_field else self._without_calls
        parser = self._pretrained.get_response_parser(schema, prefix=prompt, tools=self._tools)
        fields = {"content": "content"} | dict.fromkeys(_REASONING * self._takes_reasoning, _REASONING[0])

        def feed(text: str) -> list[tuple[str, str]]:
            pieces = []
            try:
                for event in parser.feed(text) if fields else ():
                    if event["field"] not in fields:
                        fields.clear()
                    elif event["type"] == "region_chunk":
                        pieces.append((fields[event["field"]], event["text"]))
            except (ValueError, KeyError, RecursionError):
                fields.clear()
            return pieces

        return feed

    def _parse(self, text: str, schema: dict[str, Any], prompt: str) -> Message:
        parsed = self._pretrained.parse_response(text, schema, prefix=prompt, tools=self._tools)
        reasoning = next((parsed[name] for name in _REASONING if parsed.get(name)), "")
        return parsed | {"reasoning_content": reasoning, "content": parsed.get("content") or ""}

    def _calls_in(self, parsed: Message, text: str) -> tuple[Call, ...]:
        """Return the calls. Raise ValueError for the broken ones that `parse_response` lets through."""
        if not self._calls_field:
            return ()
        if self.syntax.marker and re.search(
            f"<tool_call>|{re.escape(self.syntax.marker)}", parsed["content"]
        ):
            raise ValueError("a call was begun, but not recognised")
        entries = parsed.get("tool_calls") or []
        calls = tuple(map(_checked, entries if isinstance(entries, list) else [entries]))
        literals = self._calls_field.get("close", [])
        closing = self._calls_field.get("close_pattern") or "|".join(
            map(re.escape, [literals] if isinstance(literals, str) else literals)
        )
        text = text.replace(parsed["reasoning_content"], "", 1)
        if len(re.findall(closing, text)) < (len(calls) if self._calls_field.get("repeats") else bool(calls)):
            raise ValueError("a call is not closed")
        has_tags = calls and self._calls_field.get("content") == "xml-inline"
        if has_tags and text.count("<parameter=") > sum(len(call.arguments) for call in calls):
            raise ValueError("a parameter is not closed, and would be left out")
        return calls


def _checked(entry: Any) -> Call:
    match entry:
        case {"function": {"name": str(name), **rest}} if isinstance(rest.get("arguments", {}), dict):
            # JSON can spell NaN and half of a character, which can be neither stored nor tokenized.
            json.dumps(entry, ensure_ascii=False, allow_nan=False).encode()
            if rest.keys() <= {"type"} or "arguments" in rest:
                return Call(name, entry["function"].get("arguments", {}))
    raise ValueError("a call needs a name, and an object of arguments")
