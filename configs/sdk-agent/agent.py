"""A search agent in the OpenAI Agents SDK. Only `run` is written for raypipe."""

import difflib
import json
from pathlib import Path

from agents import Agent, AgentsException, OpenAIProvider, RunConfig, Runner, function_tool

with Path(__file__).with_name("corpus.jsonl").open(encoding="utf-8") as lines:
    PASSAGES = {passage["title"].lower(): passage["text"] for passage in map(json.loads, lines)}


@function_tool
def search(name: str) -> str:
    """Look up a person or a town."""
    found = difflib.get_close_matches(name.lower(), PASSAGES, n=1)
    return PASSAGES[found[0]] if found else "Nothing was found."


AGENT = Agent(name="Researcher", instructions="Finish with `Answer:` and one word.", tools=[search])


async def run(problem, base_url: str, api_key: str) -> str | None:  # noqa: ANN001
    config = RunConfig(
        model_provider=OpenAIProvider(base_url=base_url, api_key=api_key), tracing_disabled=True
    )
    try:
        result = await Runner.run(AGENT, problem.question, max_turns=3, run_config=config)
    except AgentsException:  # Too many turns, or an unknown tool: the model's fault, and so a wrong answer.
        return None
    return result.final_output.removeprefix("Answer:").strip()
