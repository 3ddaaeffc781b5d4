"""Completes a program with the imports, helpers and constants that other blocks of a reply define."""

import ast
import builtins
from collections.abc import Collection, Sequence

from raypipe.util.programs import Definition, bound_names, parse, used_names

_UNLISTED = "*"  # Stands for what `import *` and `from __future__` provide.


class Definitions:
    """The top-level statements of several pieces of source, by the names that they define or change."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._lines = [source.split("\n") for source in sources]
        # For each name: the last source that defines it, and the statements there that do.
        self._providers: dict[str, tuple[int, list[ast.stmt]]] = {}
        for number, source in enumerate(sources):
            for statement in getattr(parse(source), "body", []):
                for name in _defined(statement):
                    if self._providers.get(name, (-1,))[0] != number:
                        self._providers[name] = number, []
                    self._providers[name][1].append(statement)
                for name in _changed(statement):
                    if self._providers.get(name, (-1,))[0] == number:
                        self._providers[name][1].append(statement)

    def lacking_from(self, program: ast.Module, names: Collection[str]) -> str:
        """Return the source of what `program` uses, or of `names`, that `program` does not define."""
        known = bound_names(program.body, is_top_level=True) | vars(builtins).keys()
        wanted = (_free(program.body) | set(names)) - known
        wanted |= {_UNLISTED} if wanted else set()
        lines: set[tuple[int, int]] = set()
        while wanted:
            known.add(name := wanted.pop())
            source, statements = self._providers.get(name, (0, []))
            for statement in statements:
                first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
                lines |= {(source, line) for line in range(first - 1, statement.end_lineno or first)}
                wanted |= _free([statement]) - known
        return "\n".join(self._lines[source][line] for source, line in sorted(lines))


def _free(statements: list[ast.stmt]) -> set[str]:
    return {name for each in statements for name in used_names([each]) - bound_names([each])}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
        return {_UNLISTED}
    if isinstance(statement, ast.If) and "__name__" in used_names([statement.test]):
        return set()  # A demonstration.
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    # An example's loop variable or parameter may share a helper's name, and must not replace it.
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.For | ast.comprehension))
    parameters = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    return bound_names([statement]) - used_names(loop.target for loop in loops) - parameters


def _changed(statement: ast.stmt) -> set[str]:
    """Return the names whose objects a statement changes, as `table[0] = 1` and `primes.append(2)` do."""
    if isinstance(statement, Definition):
        return set()
    changed: list[ast.AST] = []
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(value, ctx=ast.Store()) | ast.Attribute(value, ctx=ast.Store()):
                changed.append(value)
            case ast.Expr(ast.Call(ast.Attribute(value))):
                changed.append(value)
    return used_names(changed)
