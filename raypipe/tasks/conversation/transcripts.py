"""Chat transcripts in OpenAI's message format, as demonstrations for the warm start."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raypipe.config.env import EnvConfig
from raypipe.data.records import Record, read_records, whole_characters
from raypipe.data.values import with_numbers
from raypipe.models.thoughts import CLOSE, OPEN
from raypipe.models.tokenizer import Tokenizer
from raypipe.tasks.conversation.conversation import PROBE, Conversation
from raypipe.tasks.conversation.syntaxes import Message
from raypipe.tasks.conversation.turns import Turn, tool_call
from raypipe.tree import Node
from raypipe.util.errors import InputError, UnfitProblem

_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}


@dataclass(frozen=True)
class Transcript:
    """One conversation of a `warm_start.file`. `tools` is None if its row does not list any."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    place: str


def holds_transcripts(location: str) -> bool:
    """Return whether a file's first row has `messages`, and not the `searches` of a search demonstration."""
    first = next(read_records(location))
    return first.first("messages") is not None and first.first("searches") is None


def read_transcripts(location: str) -> list[Transcript]:
    """Read rows with `messages`, and optionally `tools`."""
    transcripts = []
    for record in read_records(location):
        if record.first("messages") is None:
            raise record.error(f"a transcript needs `messages` (found: {', '.join(record.fields)}).")
        try:
            messages = plain_messages(_decoded(record, "messages"))
            tools = None if record.first("tools") is None else [*map(plain_tool, _decoded(record, "tools"))]
        except ValueError as error:
            raise record.error(f"{error}.") from None
        if not any(map(_is_trained, messages)) or messages[0]["role"] == "assistant":
            raise record.error("a transcript needs a prompt, and then an assistant's message to train on.")
        transcripts.append(Transcript(messages, tools, record.place))
    return transcripts


def plain_messages(given: Sequence[Any]) -> list[Message]:
    """Return messages in the form that chat templates take. Raise ValueError if one is not OpenAI's format.

    Content becomes one text, arguments become an object, and tool results follow in the order of their calls.
    """
    messages: list[Message] = []
    unanswered: list[Message] = []
    for number, each in enumerate(given, 1):
        if not isinstance(each, dict) or str(each.get("role")) not in _ROLES:
            raise ValueError(f"message {number} needs a `role`, one of {', '.join(_ROLES)}")
        message: Message = {"role": _ROLES[each["role"]], "content": _text(each.get("content"))}
        if message["role"] == "tool":
            named = [call for call in unanswered if call["id"] == each.get("tool_call_id")]
            if not unanswered:
                raise ValueError(f"message {number} is the result of no tool call")
            unanswered.remove(call := (named or unanswered)[0])
            messages.append(message | {"tool_call_id": call["id"], "name": call["function"]["name"]})
            continue
        if unanswered:
            raise ValueError(f"message {number} follows a tool call that has no result")
        if reasoning := each.get("reasoning_content") or each.get("reasoning") or each.get("thinking"):
            message["reasoning_content"] = _text(reasoning)
        if calls := each.get("tool_calls"):
            if not isinstance(calls, list):
                raise ValueError(f"message {number}'s `tool_calls` must be a list")
            message["tool_calls"] = [_call(call, f"call{number:03}{n:02}") for n, call in enumerate(calls)]
            unanswered = list(message["tool_calls"])
        messages.append(message | ({"weight": 0} if each.get("weight") == 0 else {}))
    for index, message in enumerate(messages):
        order = [call["id"] for call in message.get("tool_calls", [])]
        results = slice(index + 1, index + 1 + len(order))
        messages[results] = sorted(messages[results], key=lambda result: order.index(result["tool_call_id"]))
    return messages


def play_transcripts(
    transcripts: Sequence[Transcript], config: EnvConfig, tokenizer: Tokenizer
) -> list[list[Node]]:
    """Return each transcript as an episode, whose actions are the assistant's messages."""
    if any(transcript.tools for transcript in transcripts):
        Conversation(config, tokenizer, [PROBE]).check_calls(must_list_tools=False)
    conversations: dict[str, Conversation] = {}
    paths = []
    for transcript in transcripts:
        try:
            if (key := json.dumps(transcript.tools)) not in conversations:
                conversations[key] = Conversation(config, tokenizer, transcript.tools or [])
            paths.append(_play(conversations[key], transcript.messages))
        except (UnfitProblem, InputError) as error:
            cause = str(error).removesuffix(".")
            raise InputError(f"{transcript.place}: this transcript cannot be trained on: {cause}.") from None
    return paths


def _play(conversation: Conversation, messages: list[Message]) -> list[Node]:
    if not conversation.tools and any("tool_calls" in message for message in messages):
        raise UnfitProblem("it calls tools, but has no `tools`")
    if conversation.tokenizer.is_reasoning:
        messages = [*map(_with_thought_apart, messages)]
    messages = conversation.syntax.split(messages)
    turns = [index for index, message in enumerate(messages) if _is_trained(message)]
    path = [conversation.root(messages[: turns[0]], {})]
    for start, stop in zip(turns, [*turns[1:], None], strict=True):
        turn, ids = Turn(messages[start]), conversation.write(path, messages[start])
        if len(ids) > conversation.config.max_action_tokens:
            raise UnfitProblem(f"a turn has {len(ids)} tokens, which is more than env.max_action_tokens")
        if "tool_calls" in turn.message and any(call.error for call in conversation.read(path, ids).calls):
            raise UnfitProblem("the chat template writes one of its calls in a form that cannot be read back")
        if stop is None:
            outcome = conversation.end(turn, {})
        else:
            outcome = conversation.reply(path, ids, turn, messages[start + 1 : stop], {})
        if outcome.limit:
            raise UnfitProblem("it leaves no room for an action within env.max_context_tokens")
        observation, kept = outcome.observation_ids, outcome.context_kept
        path.append(Node(action_ids=ids, observation_ids=observation, info=outcome.info, context_kept=kept))
    return path


def _with_thought_apart(message: Message) -> Message:
    """Move a thought out of an assistant's content, where a template would drop it or close it twice."""
    thought, closing, content = message["content"].lstrip().partition(CLOSE)
    if not (message["role"] == "assistant" and thought.startswith(OPEN) and closing):
        return message
    return {"reasoning_content": thought.removeprefix(OPEN).strip()} | message | {"content": content.lstrip()}


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message


def _decoded(record: Record, key: str) -> list[Any]:
    """Return a column's list, which a table may hold as JSON text."""
    if not isinstance(value := _from_json(with_numbers(record.first(key)), f"`{key}`"), list):
        raise ValueError(f"`{key}` must be a list")
    return value


def _from_json(value: Any, what: str) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
        return json.loads(whole_characters(json.dumps(value, ensure_ascii=False)))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} must be JSON: {error}") from None


def _text(content: Any) -> str:
    if content is None or isinstance(content, str | int | float):
        return "" if content is None else str(content)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ValueError("a message's content must be text, or a list of text parts")


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{what} needs a `function` with a `name`")
    return function


def _call(entry: Any, default_id: str) -> Message:
    function = _function(entry, "a tool call")
    if not isinstance(arguments := _from_json(function.get("arguments") or {}, "a call's `arguments`"), dict):
        raise ValueError("a call's `arguments` must be a JSON object")
    return tool_call(str(entry.get("id") or default_id), function["name"], arguments)


def plain_tool(entry: Any) -> dict[str, Any]:
    """Return a tool's schema as chat templates take it. Raise ValueError if it names no function."""
    return {"type": "function", "function": _function(entry, "a tool")}
