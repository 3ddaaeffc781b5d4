"""Turns the recorded calls of an episode into a path, with a node for each call."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from raypipe.tasks.agent.recorder import Exchange
from raypipe.tasks.conversation.syntaxes import Message
from raypipe.tree import Node, shared_length


def path_of(exchanges: Sequence[Exchange], info: dict[str, Any]) -> list[Node]:
    """Return a root with `info`, and then the nodes. Each node's context is exactly its call's prompt."""
    first = exchanges[0].prompt
    results = {
        message["tool_call_id"]: message["content"]
        for exchange in reversed(exchanges)
        for message in exchange.prompt.asked.messages
        if message["role"] == "tool"
    }
    root = Node(observation_ids=first.ids, info=info | {"messages": first.asked.messages})
    return [root, *(_node(*pair, results) for pair in zip_longest(exchanges, exchanges[1:]))]


def _node(exchange: Exchange, following: Exchange | None, results: dict[str, str]) -> Node:
    completion, message = exchange.completion, exchange.reply.message
    node = Node(
        action_ids=completion.ids,
        logprobs=completion.logprobs,
        versions=completion.versions,
        finish_reason=completion.finish_reason,
        info={"well_formed": exchange.reply.well_formed, "messages": [message]},
        times=(*exchange.times, max(exchange.times[1], following.times[0] if following else 0)),
    )
    if "tool_calls" in message:
        node.info["calls"] = [
            call["function"] | ({"result": results[call["id"]]} if call["id"] in results else {})
            for call in message["tool_calls"]
        ]
    if following:
        context = exchange.prompt.ids + completion.ids
        kept = shared_length(context, following.prompt.ids)
        node.observation_ids = following.prompt.ids[kept:]
        node.context_kept = kept if kept < len(context) else None
        node.info["messages"] += _added(exchange.prompt.asked.messages, following.prompt.asked.messages)
    return node


def _added(before: list[Message], after: list[Message]) -> list[Message]:
    """Return the messages that a call adds to the one before it and that one's reply."""
    shared = next((n for n, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), None)
    if shared is None and len(after) > len(before) and after[len(before)]["role"] == "assistant":
        return after[len(before) + 1 :]
    return after[len(before) if shared is None else shared :]
