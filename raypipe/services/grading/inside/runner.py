"""The runner, which executes the program under test.

The runner shares the program's process, and so is not trusted: whatever it reports, the program could have
returned.
"""

from __future__ import annotations

import builtins
import importlib
import io
import os
import pickle
import random
import sys
import traceback
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any

from raypipe.services.grading.inside.link import Link
from raypipe.services.grading.inside.operations import OPERATIONS

_FILE = "program.py"
_STREAMS: dict[Any, Any] = {"/dev/stdin": 0, "/dev/stdout": 1}


def run_script(job: dict[str, Any]) -> None:
    """Run a program that reads standard input and prints its answer."""
    names = vars(sys.modules["__main__"])
    for name in ("marshal", "sys", "_"):  # The loader's, which would stand in for an import that is missing.
        names.pop(name, None)
    names["open"] = _open
    try:
        _load(job, names)
    except Exception as error:
        print("\n" + _describe(error), file=sys.stderr)
        sys.exit(1)


def run_calls(job: dict[str, Any]) -> None:
    """Load the program, and then answer each message on standard input with one on standard output."""
    sys.modules["program"] = module = type(sys)("program")
    runner = _Runner(vars(module), job["names"])
    try:
        _load(job, vars(module))
        _execute(job["setup"], vars(module))
    except BaseException as error:
        runner.send(["fail", _describe(error), [], []])
        os._exit(0)
    while True:
        runner.send(runner.answer(*runner.receive()))


class _Runner(Link):
    """The program's end of the link."""

    side = "p"

    def __init__(self, names: dict[str, Any], tested: list[str]) -> None:
        super().__init__()
        self._tested = tested
        self._names, self._of_tests = names, {"__name__": "tests"}
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        for number in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR if number else os.O_RDONLY), number)
        self._unbound: dict[str, Any] = {}
        self._printed, self._is_heard = io.StringIO(), False
        self._operations = {
            **OPERATIONS,
            "name": self._look_up,
            "define": lambda _: None,
            "seed": random.seed,
        }
        self.resolvers.update(pickle=self._unpickle, module=importlib.import_module)

    def exchange(self, message: list[Any]) -> tuple[str, Any]:
        self.send(message)
        return self.receive()

    def send(self, message: list[Any]) -> None:
        self._output.write(self.line(message, self.heap.prune(), self._printed.getvalue()))
        self._output.flush()
        self._printed.truncate(self._printed.seek(0))

    def receive(self) -> tuple[str, Any]:
        if not (line := self._input.readline()):
            os._exit(0)  # Exit without waiting for the program's threads.
        try:
            verb, value, (self.test, self._is_heard, depth) = self.read(line)
            sys.setrecursionlimit(max(depth, sys.getrecursionlimit()))  # The tests may have raised theirs.
            self._bind()
        except Exception as error:
            self.send(["fail", _describe(error), [], []])
            os._exit(0)
        return verb, value

    def answer(self, operation: str, operands: Any) -> list[Any]:
        try:
            with redirect_stdout(self._printed) if self._is_heard else nullcontext():
                return self.write("return", self._operations[operation](*operands))
        except BaseException as error:
            return self.write("raise", (error, _describe(error)))

    def build_class(self, bases: list[Any], description: Any) -> type:
        """Define a class of the tests from its source, as if they followed the program in one script."""
        if not isinstance(description, dict):
            return super().build_class(bases, description)
        name = description["name"]
        if not (description["is_helper"] and isinstance(self._names.get(name), type)):
            self._of_tests.update({**self._names, **self._of_tests})
            self._unbound.update(description["uses"])
            self._bind()
            _execute(description["source"], self._of_tests)
            self._names[name] = self._of_tests[name]
        self.twins.add(self._names[name])
        return self._names[name]

    def has_own_methods(self, kind: type) -> bool:
        # A test that names a class may ask whether a value is an instance of it.
        return super().has_own_methods(kind) or (
            kind.__module__ == "program" and kind.__name__ in self._tested
        )

    def _bind(self) -> None:
        """Give the tests' classes the globals that they use, apart from those that have yet to be read."""
        for name, form in list(self._unbound.items()):
            with suppress(KeyError):
                (self._of_tests[name],) = self.decode_all([form])
                del self._unbound[name]

    def _look_up(self, name: str) -> Any:
        """Return a global of the program. Its id is its name, which the checker knows without asking."""
        if name not in self._names and not hasattr(builtins, name):
            raise NameError(f"name {name!r} is not defined")
        value = self._names.get(name, getattr(builtins, name, None))
        if callable(value) and id(value) not in self.ids:
            if isinstance(value, type):
                self.describe_class(name, value)
            else:
                self.lent.add(id(value))
                self.hold(name, value)
        self.objects[name] = value
        return value

    def _unpickle(self, data: str, key: str | None) -> Any:
        value = self.objects[key] if key in self.objects else pickle.loads(bytes.fromhex(data))
        if key:
            self.hold(key, value)
        return value


def _load(job: dict[str, Any], names: dict[str, Any]) -> None:
    names["__file__"] = _FILE
    random.seed(0)
    _execute(job["prelude"], names)
    _execute(job["program"], names, _FILE)


def _execute(source: str, names: dict[str, Any], file: str = "<string>") -> None:
    exec(compile(source, file, "exec", dont_inherit=True), names)


def _open(file: Any, *rest: Any, **options: Any) -> Any:
    """Open a file, mapping /dev/stdin and /dev/stdout, which the sandbox lacks, to their descriptors."""
    return open(_STREAMS.get(file, file), *rest, **options)  # noqa: PTH123


def _describe(error: BaseException) -> str:
    lines = [
        number
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename == _FILE
    ]
    text = " ".join(f"{type(error).__name__}: {error}".split())[:500].rstrip(":")
    text += f" (line {lines[-1]})" if lines else ""
    return text + ". It is not in sandbox.packages." * isinstance(error, ModuleNotFoundError)
