"""The code environment: write or repair a program, in one action. A repair is a new prompt."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raypipe.config.env import CodeEnvConfig
from raypipe.models.thoughts import END_OF_THOUGHT, after_thought
from raypipe.problem import CodeSpec, Problem
from raypipe.protocols.environment import Outcome, prompt_node
from raypipe.services.grading.grader import Grade, Verdict
from raypipe.tasks.code.codebleu import codebleu
from raypipe.tasks.code.references import References
from raypipe.tasks.code.replies import before_closing_fence, code_in, reference_of
from raypipe.tree import Node
from raypipe.util.programs import fenced, parse
from raypipe.util.shared_calls import SharedCalls

if TYPE_CHECKING:
    from raypipe.models.tokenizer import Tokenizer

_FENCE = "```"
_WRITE, _REPAIR = "Write the program in Python.", "Write the corrected program."
_THINK = " Reason first, and end with the whole program in a ```python block."


class CodeEnv:
    """An environment whose single action is a program, which is graded against the problem's tests."""

    def __init__(self, config: CodeEnvConfig, tokenizer: "Tokenizer", grade: Grade) -> None:
        # Only a fence that starts a line ends the program, so a docstring or a string may hold one.
        self.stop: tuple[str, ...] = () if config.think else (f"\n{_FENCE}",)
        self.max_action_tokens = config.max_action_tokens
        self.config, self.tokenizer = config, tokenizer
        # Siblings often write the same program, so grade it once.
        self._grade = SharedCalls[tuple[CodeSpec, str], Verdict](self._call, remembers=False)
        self._tool, self._references = grade, References(grade)

    async def root(self, problem: Problem) -> Node:
        spec = problem.spec
        await self._references.check(spec)
        return self.prompt(problem, None if spec.buggy is None else await self.try_out(spec, spec.buggy))

    def prompt(self, problem: Problem, parent: Mapping[str, Any] | None) -> Node:
        """Return the root node that asks to repair the trial `parent`, or with None to write from scratch."""
        parts = [self.config.instructions, problem.question]
        if parent:
            parts += [f"This program is wrong:\n{fenced(parent['code'])}", parent["feedback"]]
        parts.append((_REPAIR if parent else _WRITE) + (_THINK if self.config.think else ""))
        ids = self._ask("\n\n".join(filter(None, parts)))
        ids += [] if self.config.think else self.tokenizer.encode(f"{_FENCE}python\n")
        return prompt_node(
            ids, {"question": problem.question, "parent": parent and dict(parent)}, self.config
        )

    async def step(self, problem: Problem, path: list[Node], action_ids: list[int]) -> Outcome:
        reply = self.tokenizer.decode_action(action_ids)
        turn = self.tokenizer.decode_turn(path[0].observation_ids, action_ids)
        if self.config.think and self.tokenizer.is_reasoning and not after_thought(turn):
            reply = ""  # A program in a thought that never ends is only a draft.
        code = code_in(reply, problem.spec.names) if self.config.think else before_closing_fence(reply)
        return Outcome(await self.try_out(problem.spec, code), done=True)

    def write(self, program: str) -> list[int]:
        """Return the token ids of an action that submits `program`."""
        if self.config.think:
            closing = END_OF_THOUGHT if self.tokenizer.opens_thought(self._ask(_WRITE)) else ""
            return [*self.tokenizer.encode(closing + fenced(program)), self.tokenizer.pretrained.eos_token_id]
        return self.tokenizer.encode(f"{program.rstrip()}\n{_FENCE}")

    async def try_out(self, spec: CodeSpec, code: str) -> dict[str, Any]:
        """Grade `code`, and return the trial: its code, test results, feedback and CodeBLEU."""
        code = code.rstrip()
        tree = parse(spec.whole(code))
        trial: dict[str, Any] = {"code": code, "well_formed": bool(tree and tree.body)}
        if not spec.size:  # A user may ask for a program and give no tests.
            return trial
        verdict = await self._grade((spec, code))
        trial |= {
            "results": "".join("F" if failure else "." for failure in verdict.failures),
            "tests_passed": verdict.share,
            "solved": verdict.share == 1,
            "shown_passed": not any(verdict.failures[: spec.shown]),
            "feedback": self._feedback(spec, verdict),
        }
        if spec.reference:
            trial["codebleu"] = await asyncio.to_thread(codebleu, spec.whole(code), reference_of(spec))
        return trial

    def _ask(self, text: str) -> list[int]:
        return self.tokenizer.encode_prompt([{"role": "user", "content": text}], self.config.think)

    async def _call(self, job: tuple[CodeSpec, str]) -> Verdict:
        return await self._tool(*job)

    def _feedback(self, spec: CodeSpec, verdict: Verdict) -> str:
        """Describe the first failure among the tests that may be shown, within the observation limit."""
        for number, failure in enumerate(verdict.failures[: spec.shown]):
            if failure:
                room = self.config.max_observation_tokens
                failure_ids = self._cut(failure, room // 2)
                test_ids = self._cut(
                    f"It fails this test:\n{spec.describe(number)}", room - len(failure_ids) - 1
                )
                return f"{self.tokenizer.decode(test_ids)}\n{self.tokenizer.decode(failure_ids)}"
        return "It fails a test that is not shown." if verdict.share < 1 else ""

    def _cut(self, text: str, tokens: int) -> list[int]:
        """Return the text's token ids, cut to at most `tokens` with a closing "..."."""
        ids, dots = (
            self.tokenizer.encode(text[: 50 * tokens].encode(errors="replace").decode()),
            self.tokenizer.encode("..."),
        )
        return ids if len(ids) <= tokens else ids[: tokens - len(dots)] + dots
