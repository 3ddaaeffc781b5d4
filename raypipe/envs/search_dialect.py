"""Search-R1's dialect: the tags that the agent writes, and the text that it gets back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raypipe.data.problem import Passage

STOP = ("</search>", "</answer>")
OBSERVATION_OPEN, OBSERVATION_CLOSE = "\n\n<information>", "</information>\n\n"
INVALID_NOTICE = (
    "\nThat was not an action. I must write a query between <search> and </search>, "
    "or my answer between <answer> and </answer>.\n"
)

_INSTRUCTIONS = (
    "Answer the question. To look something up, write <search> a query </search>; results come back in "
    "<information> tags. Finish with <answer> a few words </answer>."
)
_THINK_INSTRUCTIONS = " Before every search and before the answer, reason between <think> and </think>."

_TAG = re.compile(r"(</?(?:think|search|information|answer)>)")
_ACTION = re.compile(r"<(search|answer)>(.*?)</\1>", re.DOTALL)


@dataclass(frozen=True)
class Action:
    kind: Literal["search", "answer", "invalid"]
    text: str
    well_formed: bool


def instructions(think: bool) -> str:
    return _INSTRUCTIONS + _THINK_INSTRUCTIONS if think else _INSTRUCTIONS


def parse_action(written: str, think: bool) -> Action:
    """The earliest complete search or answer in one turn of the model's own text."""
    match = _ACTION.search(written)
    if match is None:
        return Action("invalid", "", False)
    pieces = _TAG.split(written)
    tags, outside = pieces[1::2], pieces[::4]
    bare = [f"<{match[1]}>", f"</{match[1]}>"]
    in_order = tags == ["<think>", "</think>", *bare] or (not think and tags == bare)
    kind: Literal["search", "answer"] = "search" if match[1] == "search" else "answer"
    return Action(kind, match[2].strip(), in_order and not "".join(outside).strip())


def write_action(kind: str, text: str, thought: str) -> str:
    # The spaces let a name be the same tokens here as in the passage that it is copied from.
    action = f"<{kind}> {text} </{kind}>"
    return f"<think> {thought} </think>\n{action}" if thought else action


def write_passages(passages: Sequence[Passage]) -> str:
    lines = (f"Doc {number}(Title: {hit.title}) {hit.text}" for number, hit in enumerate(passages, 1))
    # A passage that spells one of our tags must not seem to end the observation.
    return _TAG.sub(lambda tag: f"[{tag[0][1:-1]}]", "\n".join(lines))
