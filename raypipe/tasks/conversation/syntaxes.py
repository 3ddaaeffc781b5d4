"""How each family of chat templates writes reasoning and tool calls.

A *field* is a part of one of transformers' response templates, which says how to find that part in a turn.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

_TEXT = {"repeats": True, "join": "", "content_args": {"strip": False}}


@dataclass(frozen=True)
class Syntax:
    """The markers of one family of chat templates, and the form in which it takes messages."""

    marker: str  # A chat template that holds this text is of the family.
    calls: dict[str, Any] | None  # the field of a tool call
    thought: tuple[str, str] = ("<think>", "</think>")
    fields: dict[str, Any] = field(default_factory=dict)  # any other fields that differ from the usual ones
    one_call_a_message: bool = False
    takes_json_text: bool = False  # whether it needs arguments as JSON text, in a message with no content

    def response_template(self) -> dict[str, Any]:
        """Return the schema for transformers' `parse_response`."""
        opening, closing = self.thought
        fields = {
            "reasoning_content": _TEXT | {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing},
            "content": _TEXT,
            **self.fields,
        }
        return {
            # Of the prompt, only a thought that the template has opened belongs to the turn.
            "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(opening)}\s*)?\Z)",
            "fields": fields | ({"tool_calls": self.calls} if self.calls else {}),
        }

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Return OpenAI-format messages in the form that the template can render."""
        adapted = []
        for message in self.split(messages):
            if "reasoning_content" in message:  # Templates differ in the name that they read.
                message = message | {"thinking": message["reasoning_content"]}
                if self.one_call_a_message and "tool_calls" in message:  # gpt-oss's refuses to show both.
                    message |= {
                        "thinking": f"{message['thinking']}\n{message['content']}".strip(),
                        "content": "",
                    }
            if self.takes_json_text and "tool_calls" in message:
                message = message | {
                    "content": None,
                    "tool_calls": [*map(with_json_arguments, message["tool_calls"])],
                }
            adapted.append(message)
        return adapted

    def split(self, messages: list[Message]) -> list[Message]:
        """If a message may hold only one call, give each call its own message, followed by its result."""
        if not self.one_call_a_message:
            return messages
        split: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if message["role"] == "assistant":
                waiting = message.get("tool_calls", [])[1:]
                message = message | {"tool_calls": message["tool_calls"][:1]} if waiting else message
            elif message["role"] == "tool" and waiting and split[-1]["role"] == "tool":
                split.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
            split.append(message)
        return split


def with_json_arguments(call: Message) -> Message:
    """Return an entry of `tool_calls` with its arguments as JSON text."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _calls(function: Any = None, **keys: Any) -> dict[str, Any]:
    """Return the field of a call. By default its opening holds its name, and its body is its arguments."""
    function = function or {"name": "{name}", "arguments": "{content}"}
    return {"repeats": True, "content": "json", "transform": {"function": function}} | keys


_NEXT_OBJECT = r'\s*(?=\{\s*"(?:name|type)")'
_SYNTAXES = (
    Syntax(  # Qwen3.5 and Qwen3-Coder
        "<function=",
        _calls(
            open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            close="</tool_call>",
            content="xml-inline",
            content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        ),
    ),
    Syntax("<tool_call>", _calls("{content}", open="<tool_call>", close="</tool_call>")),  # Qwen2.5, Qwen3
    Syntax(  # Gemma 4
        "<|tool_call>",
        _calls(
            open_pattern=r"<\|tool_call>call:(?P<name>[^{\s]+)(?=\{)",
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        thought=("<|channel>thought", "<channel|>"),
    ),
    Syntax(  # gpt-oss, whose call ends its turn
        "<|channel|>",
        _calls(open_pattern=r"to=(?:functions\.)?(?P<name>[^\s<]+)[\s<].*?\|message\|>"),
        fields={
            "reasoning_content": _TEXT
            | {"open_pattern": r"<\|channel\|>(?:analysis|commentary)<\|message\|>", "close": "<|end|>"},
            "content": _TEXT | {"open": "<|channel|>final<|message|>", "close": "<|end|>"},
        },
        one_call_a_message=True,
    ),
    Syntax(  # DeepSeek-R1 and V3
        "<｜tool▁call▁begin｜>",  # noqa: RUF001
        _calls(
            open_pattern=r"(?:<.tool▁calls▁begin.>)?<.tool▁call▁begin.>\w*<.tool▁sep.>(?P<name>\S+)\s*```json",
            close_pattern=r"```\s*<.tool▁call▁end.>(?:\s*<.tool▁calls▁end.>)?",
        ),
        takes_json_text=True,
    ),
    Syntax(  # Llama 3.1 and 3.2, whose calls are bare JSON objects with semicolons between them
        "<|start_header_id|>ipython",
        _calls(
            {"name": "{content.name}", "arguments": "{content.parameters}"},
            open_pattern=rf"(?:\A\s*(?:<\|python_tag\|>)?|(?<=\}});){_NEXT_OBJECT}",
            close_pattern=rf"(?<=\}})(?=;{_NEXT_OBJECT})|\Z",
        ),
        one_call_a_message=True,
    ),
)


def syntax_of(template: str) -> Syntax:
    """Return the syntax whose marker a chat template holds, or else one with no calls."""
    return next((syntax for syntax in _SYNTAXES if syntax.marker in template), Syntax("", None))
