"""Python programs as text."""

import ast
import re
import warnings

_MOST_CHARACTERS = 200_000
_FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)


def parse(source: str) -> ast.Module | None:
    """None for what is not Python, or is too long or too deep."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source) if len(source) <= _MOST_CHARACTERS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def code_in(reply: str) -> str:
    """Its last fenced block that defines something, or else its last. Without one, all of it."""
    blocks = _FENCED.findall(reply) if "```" in reply and parse(reply) is None else []
    defining = [block for block in blocks if re.search(r"^(def|class) ", block, re.MULTILINE)]
    return (defining or blocks or [reply])[-1]


def fenced(program: str) -> str:
    return f"```python\n{program.rstrip()}\n```"
