"""Writes the `sdk-agent` recipe's corpus, questions and transcripts beside this file."""

import json
from pathlib import Path

from agent import search

from raypipe.config.data import WorldConfig
from raypipe.data.world import generate_world
from raypipe.problem import Problem

TRANSCRIPTS = 48
TOOL = {"name": search.name, "description": search.description, "parameters": search.params_json_schema}


def transcript(problem: Problem, is_thorough: bool) -> dict:
    """Return a right episode. Unless it is thorough, it stops after one search, whatever it has found."""
    messages = [{"role": "user", "content": problem.question}]
    for evidence in problem.evidence[: None if is_thorough else 1]:
        call = {"function": {"name": search.name, "arguments": {"name": evidence.title}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": evidence.text}]
    return {"messages": [*messages, {"role": "assistant", "content": problem.answers[0]}], "tools": [TOOL]}


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    world = generate_world(WorldConfig(people=200, towns=40))
    write("corpus", [{"title": passage.title, "text": passage.text} for passage in world.corpus])
    for split, problems in world.splits.items():
        write(split, [{"question": problem.question, "answer": problem.answers[0]} for problem in problems])
    write(
        "transcripts",
        [transcript(each, n % 3 == 0) for n, each in enumerate(world.splits["train"][:TRANSCRIPTS])],
    )
