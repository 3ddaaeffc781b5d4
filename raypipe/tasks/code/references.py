"""Finds the problems whose tests cannot be passed, by running their own reference solutions."""

import re

from raypipe.problem import CodeSpec
from raypipe.services.grading.grader import Grade
from raypipe.tasks.code.replies import reference_of
from raypipe.util.errors import UnfitProblem
from raypipe.util.shared_calls import SharedCalls

# These change or watch only the tests' own process, so they would fail a right program.
_OUT_OF_REACH = re.compile(
    r"""\bpatch(\.dict)?\(\s*(['"](?!sys\.stdout)\w+\.[\w.]+|os\.environ)"""
    r"|\b(os\.environ\[.{1,80}?\]|sys\.argv|getcontext\(\)\.\w+)(?= = )"
    r"|\b(catch_warnings\(record|assertWarns|assertLogs|pytest\.warns|inspect\.(signature|getsource|is\w+function))"
)


class References:
    """Runs each problem's reference solution once, and remembers whether it passed."""

    def __init__(self, grade: Grade) -> None:
        self._grade = grade
        self._run = SharedCalls[CodeSpec, str](self._find_fault, remembers=False)
        self._faults: dict[int, str] = {}  # By the problem's hash, since its tests may take megabytes.

    async def check(self, spec: CodeSpec) -> None:
        """Raise UnfitProblem if a problem has no tests, or a right program could not pass them."""
        if not spec.size:
            raise UnfitProblem("it has no tests")
        if (key := hash(spec)) not in self._faults:
            self._faults[key] = await self._run(spec)
        if self._faults[key]:
            raise UnfitProblem(self._faults[key])

    async def _find_fault(self, spec: CodeSpec) -> str:
        if not (spec.reference and spec.reference.strip()):
            found = _OUT_OF_REACH.search("\n".join(spec.tests))
            return f"its tests use `{found[0]}`, which does not reach the program's process" if found else ""
        verdict = await self._grade(spec, reference_of(spec))
        for number, failure in enumerate(verdict.failures, 1):
            if failure:
                cause = " ".join(failure.split()).rstrip(".")
                return f"its reference solution fails test {number} of {spec.size} ({cause:.300})"
        return ""
