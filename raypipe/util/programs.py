"""Helpers that parse Python source, find the names in it, and fence it in Markdown."""

import ast
import warnings
from collections.abc import Iterable

MAX_CHARACTERS = 200_000

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def parse(source: str) -> ast.Module | None:
    """Return the syntax tree, or None if `source` is not Python, or is too long or too deeply nested."""
    try:
        return ast.Module(parse_statements(source), []) if len(source) <= MAX_CHARACTERS else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def parse_statements(source: str) -> list[ast.stmt]:
    """Return the statements of `source`. Raise SyntaxError if it is not Python."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body


def used_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return every variable name that appears in the nodes."""
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def bound_names(statements: Iterable[ast.stmt], is_top_level: bool = False) -> set[str]:
    """Return the names that the statements bind. With `is_top_level`, skip those inside definitions."""
    names = set()
    for statement in statements:
        is_closed = is_top_level and isinstance(statement, Definition)
        for node in [statement] if is_closed else ast.walk(statement):
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name):
                    names.add(name)
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                    names.add(name)
                case ast.alias(name, alias):
                    names.add(alias or name.partition(".")[0])
                case ast.ExceptHandler(name=str(name)):
                    names.add(name)
    return names


def fenced(program: str) -> str:
    return f"```python\n{program.rstrip()}\n```"
