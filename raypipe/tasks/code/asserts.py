"""Static analysis that splits test code into single tests, and finds the names they take from the program."""

import ast
import builtins
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from raypipe.problem import CodeSpec
from raypipe.util.programs import Definition, bound_names, parse_statements, used_names

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def task_from_asserts(sources: Sequence[str], entry: str = "", **fields: Any) -> CodeSpec:
    """Build a `CodeSpec` from test code, without running it.

    `sources` hold statements, or define `check(candidate)`. Raise SyntaxError or ValueError if they are
    unusable.
    """
    statements = [each for source in sources for each in _unguarded(parse_statements(source), entry)]
    if check := _check_of_candidate(statements, entry):
        statements = _unwrap_check(statements, check, entry)

    helpers, setup = parse_statements(fields.pop("helpers", "")), parse_statements(fields.pop("setup", ""))
    helpers += [each for each in setup if _is_import(each) or _is_self_contained(each)]
    reference = _parse_if_possible(fields.get("reference") or "")
    program_names = bound_names(setup) | {each.name for each in reference if isinstance(each, Definition)}
    free_names = used_names(statements) - bound_names(statements) - bound_names(helpers, is_top_level=True)
    dotted = {getattr(node.value, "id", "") for node in _walk(statements) if isinstance(node, ast.Attribute)}
    modules = (free_names - program_names) & dotted & sys.stdlib_module_names
    names = (free_names - modules - (vars(builtins).keys() - program_names)) | (
        {entry} & used_names(statements)
    )
    helpers += [each for each in statements if _is_import(each)] + parse_statements(
        "\n".join(f"import {name}" for name in sorted(modules))
    )
    # The program may use the tests' imports, functions and classes that appear in its arguments.
    call_names = used_names(
        node for node in _walk(statements) if isinstance(node, ast.Call) and used_names([node.func]) & names
    )
    needed = [each for each in statements if _is_import(each) or isinstance(each, Definition)]
    setup += [each for each in needed if bound_names([each], is_top_level=True) & call_names - names]
    tests = _split(statements, names)
    return CodeSpec(
        tests, names=tuple(sorted(names)), helpers=_source(helpers), setup=_source(setup), **fields
    )


def _unguarded(statements: list[ast.stmt], entry: str) -> Iterable[ast.stmt]:
    """Yield the statements, with the checks under `if __name__ == "__main__"` lifted out so that they run."""
    for each in statements:
        is_guard = isinstance(each, ast.If) and ast.unparse(each.test) in _MAIN_GUARDS
        check = is_guard and _check_of_candidate(statements, entry)  # This runs anyway, once it is inlined.
        is_lifted = is_guard and _has_check(each, _checkers([one for one in statements if one is not check]))
        yield from getattr(each, "body", []) if is_lifted else [each]


def _check_of_candidate(statements: list[ast.stmt], entry: str) -> ast.FunctionDef | None:
    """Return the function `check`, unless it is an ordinary helper, to which the tests pass values."""
    functions = (each for each in statements if isinstance(each, ast.FunctionDef))
    check = next((each for each in functions if each.name == "check"), None)
    for node in _walk([each for each in statements if check and each is not check]):
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "check"
        if is_call and ast.unparse(node) not in (f"check({entry})", "check(candidate)"):
            return None
    return check


def _unwrap_check(statements: list[ast.stmt], check: ast.FunctionDef, entry: str) -> list[ast.stmt]:
    """Inline the body of `check(candidate)`, with its parameter replaced by `entry`."""
    if not entry or len(check.args.args) != 1:
        raise ValueError("`check` needs one parameter, and the row an `entry_point`")
    for node in _walk(check.body):
        if isinstance(node, ast.Name) and node.id == check.args.args[0].arg:
            node.id = entry
    is_metadata = [ast.unparse(each).startswith(("METADATA", "check(")) for each in statements]
    kept = [
        each for each, skip in zip(statements, is_metadata, strict=True) if not skip and each is not check
    ]
    # An entry point may be an expression, such as `Solution().add`, whose names show once it is parsed.
    return kept + (check.body if entry.isidentifier() else parse_statements(_source(check.body)))


def _split(statements: list[ast.stmt], names: set[str]) -> tuple[str, ...]:
    """Group statements into tests, each of which uses the program and ends with a check.

    A check that does not use the program joins the neighbouring test.
    """
    checkers = _checkers(statements)
    if (checkers | _test_classes(statements)) - used_names(statements):
        raise ValueError("asserts must stand at the top level, or in `check(candidate)`")
    tests: list[list[ast.stmt]] = []
    pending: list[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.Assert) and isinstance(statement.test, ast.Constant):
            continue
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            raise ValueError(f"`{ast.unparse(statement):.80}` lacks its `assert`")
        pending.append(statement)
        if isinstance(statement, Definition) or not _has_check(statement, checkers):
            continue
        if used_names(pending) & names:
            tests.append(pending)
        elif tests:
            tests[-1] += pending
        elif not names:
            raise ValueError(
                "a test calls nothing but built-ins. If the function is named as one, set `entry_point`"
            )
        else:
            continue
        pending = []
    if used_names(pending) & (names | _test_classes(statements)):
        raise ValueError(f"nothing is asserted after `{ast.unparse(pending[-1]):.80}`")
    methods = _checkers([one for each in statements if isinstance(each, ast.ClassDef) for one in each.body])
    if tests and any(getattr(node, "attr", "") in methods for node in _walk(pending)):
        tests[-1] += pending
    for node in _walk(statements):
        if isinstance(node, ast.Assert):
            node.msg = None  # Assert messages are written for people.
    return tuple(map(_source, tests))


def _checkers(statements: list[ast.stmt]) -> set[str]:
    """Return the names of the functions that check something, themselves or through one another."""
    functions = [each for each in statements if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
    found: set[str] = set()
    while more := {each.name for each in functions if each.name not in found and _has_check(each, found)}:
        found |= more
    return found


def _test_classes(statements: list[ast.stmt]) -> set[str]:
    """Return the names of the classes whose methods unittest or pytest would run."""
    classes = (each for each in statements if isinstance(each, ast.ClassDef))
    return {each.name for each in classes if any(name.startswith("test") for name in _checkers(each.body))}


def _has_check(statement: ast.stmt, checkers: set[str]) -> bool:
    return bool(used_names([statement]) & checkers) or any(
        isinstance(node, ast.Assert | ast.Raise) or getattr(node, "attr", "").startswith("assert")
        for node in ast.walk(statement)
    )


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _is_self_contained(statement: ast.stmt) -> bool:
    """Return whether this is a function that needs nothing from the program.

    Such a function can run in the checker, where the program cannot tamper with it.
    """
    free_names = used_names([statement]) - bound_names([statement])
    return (
        isinstance(statement, ast.FunctionDef)
        and free_names <= vars(builtins).keys() | sys.stdlib_module_names
    )


def _source(statements: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _walk(statements: Iterable[ast.AST]) -> Iterable[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _parse_if_possible(source: str) -> list[ast.stmt]:
    try:
        return parse_statements(source)
    except SyntaxError:
        return []
