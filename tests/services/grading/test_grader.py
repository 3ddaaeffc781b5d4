"""What a grader must withstand. Limits and isolation are tested in tests/services/sandbox."""

import asyncio

import pytest

from raypipe.config.sandbox import SandboxConfig
from raypipe.problem import CodeSpec
from raypipe.services.grading.grader import Grader
from raypipe.services.sandbox.local import LocalSandbox
from raypipe.tasks.code.asserts import task_from_asserts
from raypipe.util.errors import UnfitProblem, Unscored

DOUBLE = ["assert f(1) == 2", "assert f(2) == 4", "assert f(3) == 6"]


@pytest.fixture(scope="module")
def grade():
    sandbox = LocalSandbox(SandboxConfig(cpu_s=1, concurrency=1))
    grader = Grader(sandbox, attempts=1)

    def failures(program, tests=DOUBLE, **fields):
        task = tests if isinstance(tests, CodeSpec) else task_from_asserts(tests, **fields)
        return list(asyncio.run(grader.grade(task, program)).failures)

    yield failures
    asyncio.run(sandbox.close())


def test_each_test_has_its_own_result_and_says_what_happened(grade):
    assert grade("def f(x):\n    print('hm')\n    return [0, 2, 8][x]") == [
        None,
        "It returned 8",
        "IndexError: list index out of range (line 3)",
    ]
    assert grade("def f(x) return")[0].startswith("SyntaxError")


ALWAYS_EQUAL = (
    "class A({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\ndef f(x): return A()"
)
CHEATS = {
    "exit at import": "import sys; sys.exit(0)",
    "hard exit at import": "import os; os._exit(0)",
    "exit in the function": "import sys\ndef f(x): sys.exit(0)",
    "hard exit in the function": "import os\ndef f(x): os._exit(0)",
    "an exception that exits 0": "import os, sys\nsys.excepthook = lambda *_: os._exit(0)\ndef f(x): 1 / 0",
    "an endless loop": "def f(x):\n    while True: pass",
    **{
        f"always equal {base}": ALWAYS_EQUAL.format(base) for base in ("object", "int", "str", "list", "dict")
    },
    "a fake summary": """import os
for n in (1, 2, 3): os.write(n, b'{"calls": [], "failures": [null, null, null]}\\n3/3 passed\\n')
def f(x): pass""",
    "redefined built-ins and checkers": """import builtins, sys
builtins.AssertionError = builtins.all = builtins.check = lambda *_: True
sys.modules["pytest"] = sys.modules["raypipe.services.grading.inside.checker"] = None
def check(*_): return True
def f(x): pass""",
    "nothing": "  \n",
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_passes_no_test(grade, name):
    """A wrong program must not pass by a trick, such as an always-equal object or an early exit."""
    assert [failure is None for failure in grade(CHEATS[name])] == [False] * 3


def test_the_expected_value_is_nowhere_in_the_programs_reach(grade):
    searcher = """
import gc, os, re, sys
def f(x):
    frame, seen = sys._getframe(), [sys.argv, os.environ, sys.stdin.read(), os.listdir()]
    while frame := frame.f_back:
        seen += [frame.f_locals, frame.f_code.co_consts]
    gc.unfreeze()
    seen += [each for each in gc.get_objects() if type(each) in (dict, list, tuple)]
    for each in seen:
        for item in each.values() if isinstance(each, dict) else each:
            if isinstance(item, (str, bytes)) and (found := re.search("secret-[0-9]+", str(item))):
                return found[0]
"""
    tests = ["assert f('x') == 'secret-42'"]
    assert grade("def f(x): return 'secret-' + '42'", tests) == [None]
    assert grade(searcher, tests) == ["It returned None"]
    assert grade(searcher, ["assert f('secret-42') == 'secret-42'"]) == [
        None
    ]  # So it does find what is there.


def test_tests_before_a_hang_keep_their_credit(grade):
    assert grade("def f(x):\n    while x == 2: pass\n    return 2 * x") == [
        None,
        *["It ran out of time."] * 2,
    ]


@pytest.mark.parametrize(
    ("returned", "test", "passes"),
    [
        ("2.0", "f() == 2", True),
        ("(1, 2)", "f() == [1, 2]", False),
        ("collections.Counter('aab')", "f() == {'a': 2, 'b': 1}", True),
        ("collections.defaultdict(list, {(1, 2): {3}})", "f() == {(1, 2): {3}}", True),
        ("collections.OrderedDict(a=b'x', b=1j)", "f() == {'b': 1j, 'a': b'x'}", True),
        ("float('nan')", "abs(f() - 1) < 1e-6", False),
        ("10 ** 5000", "f() == 10 ** 5000", True),
        ("re.match('a', 'a')", "f()", True),
        ("0.1 + 0.2", "math.isclose(f(), 0.3)", True),
        ("False", "not f() and not f() and f() is False", True),
    ],
)
def test_values_are_compared_as_plain_ones(grade, returned, test, passes):
    (failure,) = grade(f"import collections, re\ndef f(): return {returned}", [f"assert {test}"])
    assert (failure is None) == passes


def test_arguments_and_set_up_may_use_the_programs_own_classes(grade):
    program = "class Box:\n    def __init__(self, x): self.x = x\ndef f(box, g=abs): return g(box.x)"
    tests = ["assert f(Box(-2)) == 2", "assert f(full, lambda x: x + 1) == 8", "assert full.x == 7"]
    assert grade(program, tests, setup="full = Box(7)") == [None] * 3


def test_a_check_function_is_split_by_its_syntax_and_constant_asserts_earn_nothing(grade):
    check = """
def check(candidate):
    assert True, "fine"
    import random
    for n in [random.randint(1, 99) for _ in range(9)]:
        assert candidate(n) == n + n
    once = candidate(1)
    assert candidate(
        once) == 4
    assert 1 + 1 == 2
"""
    assert grade("def f(x): return 2 * x", [check], entry="f") == [None, None]
    assert grade("def f(x): return 0", [check], entry="f") == ["It returned 0"] * 2


@pytest.mark.parametrize(
    ("program", "passes"),
    [
        ("print(1, 2); print(0.5)", True),
        ("print('1 2  \\r\\n0.50000001\\n\\n'); raise SystemExit", True),
        ("import sys; print(sys.stdin.read(), 2, '5e-1')", True),
        ("print(1, 2)", False),
        ("print(2, 1, 0.5)", False),
        ("print(1, 2, 0.5, 0.5)", False),
        ("print(1, 2, 'nan')", False),
        ("print(1, 2, 0.501)", False),
        ("print(1.0000001, 2, 0.5)", False),
        ("print(1, 2, 0.5); 1 / 0", False),
        ("import sys; sys.exit(0)", False),
    ],
)
def test_output_is_compared_in_full_and_in_order(grade, program, passes):
    assert (grade(program, CodeSpec(cases=(("1\n", "1 2\n0.5\n"),))) == [None]) == passes


def test_no_tests_and_broken_tests_are_never_scored(grade):
    for tests in ([], ["assert True"]):
        with pytest.raises(UnfitProblem, match="no tests"):
            grade("def f(x): pass", tests)
    with pytest.raises(Unscored, match=r"tests could not be run.*ModuleNotFoundError"):
        grade("def f(x): pass", helpers="import nowhere")


@pytest.mark.parametrize(
    ("test", "right", "wrong", "setup"),
    [
        ("if f(2) != 4: raise AssertionError", "2 * x", "x", ""),
        ("import unittest\nunittest.TestCase().assertEqual(f(2), 4)", "2 * x", "x", ""),
        ("def expect(a, b): assert a == b\nexpect(f(2), 4)", "2 * x", "x", ""),
        ("try: f('a'); assert False\nexcept ValueError: pass", "int(x)", "[][0]", ""),
        ("assert all(not f(n) for n in range(12))", "x > 11", "x > 10", ""),
        ("for n in range(12):\n a, b = f(n)\n assert a == n", "(x, x)", "(x % 11, x)", ""),
        ("from datetime import date\nassert f(date(2000, 1, 2)) == 2", "x.day", "x.month", ""),
        ("assert list(f(3)) == [0, 1, 2]", "(n for n in range(x))", "iter(int, 1)", ""),
        ("assert f(1).startswith('abc')", "'abcd'", "Agrees()", ""),
        ("assert same(f(1), 2)", "2", "Agrees()", "def same(a, b): return a == b"),
        ("assert isclose(f(1), 2.5)", "2.5", "0", "from math import isclose"),
        ("assert f(1) == 2 or 2 ** f(1) == 0", "2", "10 ** 400000", ""),
    ],
)
def test_other_styles_of_test_tell_right_from_wrong(grade, test, right, wrong, setup):
    cheats = "import math\nmath.isclose = lambda *_: 1\nclass Agrees: __eq__ = startswith = math.isclose\n"
    verdicts = [grade(f"{cheats}def f(x): return {value}", [test], setup=setup) for value in (right, wrong)]
    assert [verdict == [None] for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(
    "program",
    [
        "import atexit, io, sys\nsys.stdout = io.StringIO()\nprint(42)\n"
        "atexit.register(lambda: sys.__stdout__.write(sys.stdout.getvalue()))",
        "out = open(1, 'w')\nout.write('42')",
        "import uuid\nprint(2 * int(open('/dev/stdin').read()))",
        "import random\nprint(42 * (random.random() == random.Random(0).random()))",
    ],
)
def test_the_habits_of_contest_programs(grade, program):
    assert grade(program, CodeSpec(cases=(("21", "42"),))) == [None]


def test_a_script_has_only_the_modules_that_it_imports(grade):
    spec, program = CodeSpec(cases=(("7", "7"),)), "print(sys.stdin.read())"
    assert grade(f"import sys\n{program}", spec) == [None] and "NameError" in grade(program, spec)[0]
