"""Finds the program in a model's reply, among its reasoning, drafts, examples and sample output."""

import ast
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from raypipe.problem import CodeSpec
from raypipe.tasks.code.joining import Definitions
from raypipe.util.programs import MAX_CHARACTERS, parse

_MAX_BLOCKS = 32
_MAX_REASONING_TAGS = 8
_REASONING_END = re.compile(r"</(think|thinking|thought|reasoning)>|\[/THINK\]", re.IGNORECASE)
_ANSWER = re.compile(r"\A\s*<answer>|</answer>\s*\Z")
# A fence opens a block at the start of a line. At the end of a sentence, it must name Python or nothing.
_OPENING = re.compile(
    r"^(?P<indent>[ \t]*)(?P<fence>`{3,}+|~{3,}+)(?P<tag>[^\n`]*)\n|```(?P<late_tag>py\w*)?[ \t]*\n",
    re.MULTILINE | re.IGNORECASE,
)
# The closing quote is optional, so that an unclosed string is scanned only once.
_STRING_OR_COMMENT = "|".join(
    [rf"{q * 3}(?:\\[\s\S]|[^\\])*?(?:{q * 3}|\\?\Z)|{q}(?:\\[\s\S]|[^\\\n{q}])*+{q}?" for q in "\"'"]
    + ["#.*"]
)
_STATEMENT = re.compile(r"^[ \t]*(def|class|import|from|for|while|if|return|print)\b", re.MULTILINE)
_READS = re.compile(r"\b(input|stdin)\b(?! ?=)|\b(open|read)\(0")
_PRINTS = re.compile(r"\b(print|stdout)\b")


@dataclass(frozen=True)
class _Block:
    """A piece of a reply that may be a program. `span` is its place in the reply."""

    code: str
    tag: str = ""  # the language that its fence names
    span: range = range(0)

    @cached_property
    def is_body(self) -> bool:
        """Return whether the code is indented, as the body of a function that the prompt began."""
        return next((line for line in self.code.split("\n") if line.strip()[:1] not in "#"), "")[:1].isspace()

    @cached_property
    def tree(self) -> ast.Module | None:
        return parse(f"def _():\n{self.code}" if self.is_body else self.code)

    @cached_property
    def is_code(self) -> bool:
        """Return whether this is Python, even if broken. Printed values may parse, but they do nothing."""
        if self.tag and not self.tag.startswith("py"):
            return False
        if self.tree is None:
            return bool(_STATEMENT.search(self.code)) and ">>> " not in self.code
        statements = getattr(self.tree.body[0], "body", []) if self.is_body else self.tree.body
        return not all(map(_does_nothing, statements))


def code_in(reply: str, names: Sequence[str] = ()) -> str:
    """Return the program in a model's reply, which may be bare code.

    `names` are those that the tests take from the program. With none, the program reads input and prints.
    """
    reply = _after_reasoning(
        reply.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")[-5 * MAX_CHARACTERS :]
    )
    if _Block(reply).tree or not (blocks := [*deque(_blocks(reply), _MAX_BLOCKS)]):
        return reply
    definitions = Definitions([block.code for block in blocks if block.is_code])
    programs = [(block, _with_helpers(block, definitions, names)) for block in blocks]
    return max(reversed(programs), key=lambda each: _rank(each[0], each[1], names))[1]


def reference_of(spec: CodeSpec) -> str:
    """Return a problem's reference solution without any fence or prose around it, or "" if it has none."""
    return code_in(spec.reference or "", spec.names)


def before_closing_fence(reply: str) -> str:
    """Return the program in a reply that continues a block which the prompt opened."""
    return reply[: _block_end(reply, 0)]


def _after_reasoning(reply: str) -> str:
    """Return what follows the reasoning's closing tag. The prompt may have held the opening tag."""
    for _ in range(_MAX_REASONING_TAGS):
        if not _REASONING_END.search(reply) or _Block(reply).tree:
            break
        programs = [block.span for block in deque(_blocks(reply), _MAX_BLOCKS) if block.tree]
        tags = (tag for tag in _REASONING_END.finditer(reply) if not any(tag.start() in p for p in programs))
        if not (tag := next(tags, None)):
            break
        reply = re.sub(r"\A[ \t]+|\A\s*\n", "", reply[tag.end() :])
    return _ANSWER.sub("", reply)


def _blocks(reply: str) -> Iterator[_Block]:
    """Yield the fenced blocks, and any code before the first fence, whose block the prompt opened."""
    position = _block_end(reply, 0)
    first = _Block(reply[:position], span=range(position))
    is_only_fence = reply.count("```") == 1 and not reply[position:].strip("` \n")
    if position < len(reply) and (is_only_fence or (first.tree and first.is_code)):
        yield first
        position = _after_fence(reply, position)
    else:
        position = 0
    while opening := _OPENING.search(reply, position):
        indent, tag = opening["indent"] or "", opening["tag"] or opening["late_tag"] or ""
        end = _block_end(reply, opening.end(), opening["fence"] or "```", indent)
        code = _outdented(reply[opening.end() : end], indent)
        yield _Block(code, tag.strip(" \t{.").lower(), range(opening.end(), end))
        position = _after_fence(reply, end)


def _block_end(reply: str, start: int, fence: str = "```", indent: str = "") -> int:
    """Return where the block at `start` ends. A fence in a valid program's string or comment is text."""
    if (first := reply.find(fence, start)) < 0:
        return len(reply)
    text = reply[start : start + MAX_CHARACTERS]
    tokens = re.finditer(rf"{_STRING_OR_COMMENT}|(?P<end>{fence}|\Z)", text)
    end = start + next(token.start() for token in tokens if token["end"] is not None)
    return end if end > first and _Block(_outdented(reply[start:end], indent)).tree else first


def _after_fence(reply: str, position: int) -> int:
    """Return the position after a closing fence. One that names Python opens the next block instead."""
    fence = re.compile(r"(?!`+py)[`~]*", re.IGNORECASE).match(reply, position)
    return fence.end() if fence else position


def _outdented(code: str, indent: str) -> str:
    return "\n".join(line.removeprefix(indent) for line in code.split("\n"))


def _with_helpers(block: _Block, definitions: Definitions, names: Sequence[str]) -> str:
    if not (helpers := block.tree and definitions.lacking_from(block.tree, () if block.is_body else names)):
        return block.code
    return f"{block.code}\n{helpers}\n" if block.is_body else f"{helpers}\n\n{block.code}"


def _rank(block: _Block, program: str, names: Sequence[str]) -> tuple[bool, ...]:
    """Return what speaks for a block being the answer, the strongest sign first."""
    is_marked = block.tag.startswith("py")
    if not names:
        reads, prints = bool(_READS.search(program)), bool(_PRINTS.search(program))
        return block.is_code, reads and prints, reads, prints, is_marked
    name = "|".join(map(re.escape, names))
    defines = re.search(rf"^[ \t]*((async )?def|class) +({name})\b", block.code, re.MULTILINE)
    assigns = re.search(rf"^({name}) *=", block.code, re.MULTILINE)
    return (
        bool(defines) and block.is_code,
        bool(defines),
        bool(assigns),
        block.is_code,
        block.is_body,
        is_marked,
    )


def _does_nothing(statement: ast.stmt) -> bool:
    has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return isinstance(statement, ast.Expr | ast.AnnAssign) and not has_call
