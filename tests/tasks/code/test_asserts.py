"""The splitting of test code, checked against running that code whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.tasks.code.asserts import task_from_asserts
from raypipe.tasks.code.plus_script import split_script

STYLES = [
    "assert f({0}) == {0}",
    "assert f(\n    {0}\n) == {0}, 'assert f(99)'",
    "value = f({0})\nassert value == {0}",
    "# assert f(99) == 0\nassert True\nassert f({0}) == {0}\nassert len('a;b') == 3",
    "for n in [{0}]:\n    assert f(n) == n",
    "if f({0}) != {0}:\n    raise AssertionError",
    "def expect(a, b):\n    assert a == b\nexpect(f({0}), {0})",
    "def inner{0}():\n    assert f({0}) == {0}\ndef outer{0}():\n    inner{0}()\nouter{0}()",
    "assert math.isclose(f({0}), {0})",
]


def run(spec, wrong):
    """Return whether each test passes, and the calls made, for a function that is wrong on some inputs."""
    calls, passed = [], []
    names = {"__name__": "tests", "f": lambda n: calls.append(n) or n + (n in wrong)}
    exec(spec.helpers, names)
    for test in spec.tests:
        try:
            exec(test, names)
            passed.append(True)
        except AssertionError:
            passed.append(False)
    return passed, calls


def indented(header, source):
    return header + "".join(f"\n    {line}" for line in source.split("\n"))


@given(
    st.lists(st.sampled_from(STYLES), min_size=1, max_size=6),
    st.sets(st.integers(0, 5)),
    st.sampled_from(["list", "text", "check", "main"]),
)
def test_every_check_is_one_test_that_fails_only_for_its_own_input(styles, wrong, form):
    sources = [style.format(n) for n, style in enumerate(styles)]
    text = "\n".join(sources)
    given_as = {
        "list": sources,
        "text": [text],
        "check": [indented("def check(candidate):", text.replace("f(", "candidate(")) + "\ncheck(f)"],
        "main": [sources[0], indented("if __name__ == '__main__':", "\n".join([*sources[1:], "pass"]))],
    }
    spec, numbers = task_from_asserts(given_as[form], "f"), list(range(len(sources)))
    assert (spec.names, *run(spec, wrong)) == (("f",), [n not in wrong for n in numbers], numbers)


@pytest.mark.parametrize(
    "source",
    [
        "def a(): assert f(1) == 1\ndef b(): a()\nassert f(0) == 0\nb()",
        "assert f(0) == 0\nif '__main__' == __name__:\n    assert f(1) == 1",
        "def check(n): assert f(n) == n\nfor n in (0, 1): check(n)",
        "class C:\n    def ok(self, n): assert f(n) == n\nc = C()\nassert f(0) == 0\nc.ok(1)",
        "def check(a, b): assert a == b\ncheck(f(0), 0)\ncheck(f(1), 1)",
        "def check(g):\n    assert g(0) == 0\n    assert g(1) == 1\ndef main(): check(f)\n"
        "if __name__ == '__main__':\n    main()",
    ],
)
def test_a_check_is_run_however_it_is_reached(source):
    spec = task_from_asserts([source], "f")
    assert [all(run(spec, wrong)[0]) for wrong in ([], [0], [1])] == [True, False, False]


def test_an_entry_point_may_be_a_method():
    spec = task_from_asserts(["def check(candidate):\n    assert candidate(1) == 2"], "Solution().double")
    assert (spec.names, spec.tests) == (("Solution",), ("assert Solution().double(1) == 2",))


@given(st.lists(st.tuples(st.text(), st.lists(st.integers() | st.text())), min_size=1, max_size=4))
def test_a_script_of_the_hub_gives_each_input_its_own_result(pairs):
    script = "def assertion(out, exp, atol):\n    seen.append((out, exp))\n\n"
    script += f"inputs = {[[given] for given, _ in pairs]}\nresults = {[result for _, result in pairs]}\n"
    script += "for i, (inp, exp) in enumerate(zip(inputs, results)):\n    assertion(f(*inp), exp, 0)\n"
    spec, names = split_script(script, ""), {"seen": [], "f": lambda value: value}
    exec("\n".join([spec.helpers, *spec.tests]), names)
    assert (spec.size, spec.names, names["seen"]) == (len(pairs), ("f",), pairs)


@pytest.mark.parametrize(
    "unrun",
    [
        "class TestIt(unittest.TestCase):\n    def test_two(self):\n        self.assertEqual(f(2), 2)",
        "async def test_two():\n    assert f(2) == 2",
    ],
)
def test_checks_that_nothing_calls_are_refused(unrun):
    with pytest.raises(ValueError, match="must stand at the top level"):
        task_from_asserts([unrun, "assert f(1) == 1"])


def test_the_definition_of_an_async_check_is_no_test_of_its_own():
    spec = task_from_asserts(["import asyncio\nasync def main():\n    assert f(1) == 2\nasyncio.run(main())"])
    assert (spec.names, spec.size) == (("f",), 1)
