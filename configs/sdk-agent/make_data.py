"""Writes the `sdk-agent` recipe's corpus, questions and transcripts beside this file."""

import json
from pathlib import Path

from agent import AGENT, search

from raypipe.config.data import WorldConfig
from raypipe.data.world import generate_world
from raypipe.problem import Problem

TRANSCRIPTS = 64
TOOL = {"name": search.name, "description": search.description, "parameters": search.params_json_schema}


def transcript(problem: Problem, searches: bool) -> dict:
    """Return a right episode. Unless it searches, it gives an answer that the model could only guess."""
    messages = [
        {"role": "system", "content": AGENT.instructions},
        {"role": "user", "content": problem.question},
    ]
    for evidence in problem.evidence if searches else ():
        call = {"function": {"name": search.name, "arguments": {"name": evidence.title}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": evidence.text}]
    answer = {"role": "assistant", "content": f"Answer: {problem.answers[0]}"}
    return {"messages": [*messages, answer], "tools": [TOOL]}


def write(name: str, rows: list[dict]) -> None:
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    world = generate_world(WorldConfig(people=250, towns=40, hops=1))
    write("corpus", [{"title": passage.title, "text": passage.text} for passage in world.corpus])
    for split, problems in world.splits.items():
        write(split, [{"question": problem.question, "answer": problem.answers[0]} for problem in problems])
    write(
        "transcripts",
        [transcript(each, n % 4 == 0) for n, each in enumerate(world.splits["train"][:TRANSCRIPTS])],
    )
