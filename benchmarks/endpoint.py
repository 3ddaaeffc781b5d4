"""The processor time that the endpoint adds to a call of an existing agent, with many episodes at once.

Each episode is a real worker process, which makes ten calls with a tool's result after each. The engine is
scripted and answers at once. The time is the generator process's: HTTP, the chat template, tokenizing,
parsing, recording and building the nodes. `ratio` is that time over the time of the same calls with no
endpoint, in which the chat template and the tokenizer are all that runs.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import sides

from raypipe.agent import Agent
from raypipe.config.loading import load_recipe
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.engine import Completion, Request
from raypipe.protocols.environment import close_env
from raypipe.tasks.families import make_task
from raypipe.util.concurrency import together

CALLS = 10
RESULT = "Vemel lies on the river Fofel, was founded by Fetrun and exports silk. " * 5
TOOLS = [{"name": "search", "parameters": {"type": "object", "properties": {"name": {"type": "string"}}}}]
REPLY = '<tool_call>{"name":"search","arguments":{"name":"Vemel"}}</tool_call><|im_end|>'
AGENT = f"""
import http.client, json, urllib.parse

def run(problem, base_url, api_key):
    link = http.client.HTTPConnection(urllib.parse.urlsplit(base_url).netloc)
    messages = [{{"role": "user", "content": problem.question}}]
    for _ in range({CALLS}):
        body = json.dumps({{"messages": messages, "tools": {TOOLS}}}).encode()
        link.request("POST", "/v1/chat/completions", body, {{"Authorization": f"Bearer {{api_key}}"}})
        messages.append(json.load(link.getresponse())["choices"][0]["message"])
        messages.append({{"role": "tool", "content": {RESULT!r}}})
    return 0
"""


class Scripted:
    """An engine that answers a turn once every episode has asked for it, so that all are open at once."""

    def __init__(self, ids: list[int], episodes: int) -> None:
        self._ids, self._turn, self.lengths = ids, asyncio.Barrier(episodes), list[int]()

    async def generate(self, request: Request) -> Completion:
        self.lengths.append(len(request.prompt_ids))
        await self._turn.wait()
        return Completion(list(self._ids), [0.0] * len(self._ids), [0] * len(self._ids), "eos")


async def measure(file: Path, episodes: int, rounds: int) -> dict[str, Any]:
    limits = [f"env.file={file}", f"env.concurrency={episodes}", "env.max_context_tokens=4096"]
    recipe = load_recipe("sdk-agent", limits)
    tokenizer, problem = Tokenizer.of(recipe.model), Problem("world", "0", "Who founded Vemel?", ())
    engine: Any = Scripted(tokenizer.pretrained.encode(REPLY, add_special_tokens=False), episodes)
    agent = Agent(engine, make_task(recipe).make_env(tokenizer, {}), 1.0)

    async def episode(seed: int) -> Any:
        root = await agent.env.root(problem)
        return [root, *await agent.finish(problem, [root], seed)]

    def encode_alone(path: Any) -> float:
        started, messages = time.process_time(), []
        for node in path[:-1]:
            messages += node.info["messages"]
            tokenizer.encode_chat(messages, TOOLS)
        return time.process_time() - started

    try:
        await together(map(episode, range(episodes)))  # It starts the workers.
        added, alone = [], []
        for _ in range(rounds):
            started = time.process_time()
            paths = await together(map(episode, range(episodes)))
            added.append(1000 * (time.process_time() - started) / episodes / CALLS)
            alone.append(1000 * sum(map(encode_alone, paths)) / episodes / CALLS)
    finally:
        await close_env(agent.env)
    return {
        "ratio": statistics.median(added) / statistics.median(alone),
        "ms_for_a_call": statistics.median(added),
        "ms_in_each_round": added,
        "ms_for_the_template_alone": statistics.median(alone),
        "episodes": episodes,
        "prompt_tokens": {"median": statistics.median(engine.lengths), "max": max(engine.lengths)},
    }


if __name__ == "__main__":
    given = sides.begin(sides.parser(__doc__, rounds=5))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "searcher.py")).write_text(AGENT)
        sides.report(given, **asyncio.run(measure(file, 16 if given.quick else 256, given.rounds)))
