"""Cuts test code into single tests, and finds the names that they take from the program. Nothing is run."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from raypipe.data.problem import CodeTask


def task_from_asserts(sources: Sequence[str], entry: str = "", **fields: Any) -> CodeTask:
    """`sources` hold statements, or define `check(candidate)`. Raises SyntaxError, or ValueError."""
    statements = [statement for source in sources for statement in _parse(source)]
    is_check = [isinstance(each, ast.FunctionDef) and each.name == "check" for each in statements]
    if any(is_check):
        statements = _unwrap_check(statements, is_check.index(True), entry)

    helpers = fields.pop("helpers", "")
    setup, reference = _parse(fields.get("setup", "")), _parse_if_possible(fields.get("reference") or "")
    used = {node.id for node in _walk(statements) if isinstance(node, ast.Name)}
    theirs = {each.name for each in reference if isinstance(each, ast.FunctionDef | ast.ClassDef)}
    theirs |= _bound(each for each in setup if not isinstance(each, ast.Import | ast.ImportFrom))
    outside = used - _bound(statements) - _bound(_parse(helpers), is_top_level=True)
    dotted = {
        node.value.id
        for node in _walk(statements)
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    modules = (outside - theirs) & dotted & sys.stdlib_module_names
    names = (outside - modules - (vars(builtins).keys() - theirs)) | ({entry} & used)
    helpers += "".join(f"\nimport {name}" for name in sorted(modules))
    return CodeTask(tests=_split(statements, names), names=tuple(sorted(names)), helpers=helpers, **fields)


def _unwrap_check(statements: list[ast.stmt], place: int, entry: str) -> list[ast.stmt]:
    check: Any = statements[place]
    if not entry or len(check.args.args) != 1:
        raise ValueError("`check` needs one parameter, and the row an `entry_point`")
    for node in _walk(check.body):
        if isinstance(node, ast.Name) and node.id == check.args.args[0].arg:
            node.id = entry
    is_metadata = [ast.unparse(each).startswith(("METADATA", "check(")) for each in statements]
    kept = [
        each for each, skip in zip(statements, is_metadata, strict=True) if not skip and each is not check
    ]
    return kept + check.body


def _split(statements: list[ast.stmt], names: set[str]) -> tuple[str, ...]:
    """A test ends with an assert and uses the program. One that does not use it joins its neighbour."""
    tests: list[list[ast.stmt]] = []
    pending: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant):
            continue
        pending.append(statement)
        if isinstance(statement, ast.FunctionDef) or not any(
            isinstance(n, ast.Assert) for n in ast.walk(statement)
        ):
            continue
        if any(isinstance(node, ast.Name) and node.id in names for node in _walk(pending)):
            tests.append(pending)
        elif tests:
            tests[-1] += pending
        else:
            continue
        pending = []
    if any(isinstance(node, ast.Assert) for node in _walk(pending)) and any(
        isinstance(each, ast.FunctionDef) for each in pending
    ):
        raise ValueError("asserts must stand at the top level, or in `check(candidate)`")
    for node in _walk(statements):
        if isinstance(node, ast.Assert):
            node.msg = None  # They are addressed to people.
    return tuple("\n".join(map(ast.unparse, test)) for test in tests)


def _bound(statements: Iterable[ast.stmt], is_top_level: bool = False) -> set[str]:
    names = set()
    for statement in statements:
        is_closed = is_top_level and isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in [statement] if is_closed else ast.walk(statement):
            match node:
                case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                    names.add(name)
                case ast.alias(name, alias):
                    names.add(alias or name.partition(".")[0])
                case ast.ExceptHandler(name=str(name)):
                    names.add(name)
    return names


def _walk(statements: Iterable[ast.stmt]) -> Iterable[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source).body


def _parse_if_possible(source: str) -> list[ast.stmt]:
    try:
        return _parse(source)
    except SyntaxError:
        return []
