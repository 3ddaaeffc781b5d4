"""Turns the recorded calls of an episode into a path, with a node for each call."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from raypipe.tasks.agent.recorder import Exchange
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
    nodes = [_node(*pair, results) for pair in zip_longest(exchanges, exchanges[1:])]
    asked = [each.prompt.asked.messages for each in exchanges]
    for count, node in enumerate(nodes[:-1], 1):
        # What the next call adds to the conversation that it continues, apart from the model's own words.
        added = asked[count][max(shared_length(asked[count], each) for each in asked[:count]) :]
        node.info["messages"] += [each for each in added if each["role"] != "assistant"]
    return [root, *nodes]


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
    return node
