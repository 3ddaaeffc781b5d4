import asyncio

import pytest

from raypipe.config.data import EvalConfig, FunctionsConfig
from raypipe.evaluation.metrics import summarize
from raypipe.tasks.code import rewards as rewards
from raypipe.tasks.code.codebleu import codebleu
from raypipe.tasks.code.evaluation import predict_programs
from raypipe.tasks.code.functions import generate_functions
from tests.scripted import episode
from tests.scripted_code import HARD_CODED, RIGHT, ZERO, coder, doubling


def test_a_repair_shows_the_program_and_its_failure_and_ends_at_the_fence(tokenizer):
    with coder(tokenizer, [f"{RIGHT}\n```"]) as agent:
        root, node = asyncio.run(episode(agent, doubling(buggy=ZERO)))
    assert tokenizer.decode(root.observation_ids) == (
        f"<|start|>user\nDouble it.\n\nThis program is wrong:\n```python\n{ZERO}\n```\n\n"
        "It fails this test:\nassert f(11) == 22\nIt returned 0\n\nWrite the corrected program.<|eos|>"
        "<|start|>assistant\n```python\n"
    )
    assert (node.info["code"], node.info["solved"], agent.engine.requests[0].stop) == (
        RIGHT,
        True,
        ("\n```",),
    )


@pytest.mark.parametrize("think", [False, True])
def test_backticks_in_a_docstring_do_not_end_the_program(tokenizer, think):
    program = 'def f(x):\n    """So:\n    ```\n    f(1)\n    ```\n    """\n    return 2 * x'
    reply = "I need a ```python block.\n</think>\n```python\n" * think + f"{program}\n```"
    with coder(tokenizer, [reply], think=think) as agent:
        _, node = asyncio.run(episode(agent, doubling()))
    assert (node.info["code"], node.info["solved"]) == (program, True)
    assert not any(stop in program for stop in agent.env.stop)


def test_hard_coding_the_shown_test_shows_as_a_gap_and_learns_nothing_of_the_rest(tokenizer):
    with coder(tokenizer, [f"I see.\n```python\n{HARD_CODED}\n```"], think=True) as agent:
        root, node = asyncio.run(episode(agent, doubling()))
        again = agent.env.prompt(doubling(), node.info)
    assert (node.info["shown_passed"], node.info["solved"], node.info["tests_passed"]) == (True, False, 1 / 3)
    assert "f(11) == 22" in tokenizer.decode(root.observation_ids)
    assert not any(text in tokenizer.decode(again.observation_ids) for text in ("333", "666", "f(0)"))


def test_feedback_is_cut_to_its_budget_and_keeps_both_parts(tokenizer):
    problem = doubling(tests=[f"assert f({list(range(999))}) == 1"])
    with coder(tokenizer, [], max_observation_tokens=64) as agent:
        feedback = asyncio.run(agent.env.try_out(problem.spec, "def f(x): raise KeyError('z' * 9999)"))[
            "feedback"
        ]
    assert len(tokenizer.encode(feedback)) <= 64
    assert ("assert f([0" in feedback, "KeyError" in feedback) == (True, True)


@pytest.mark.parametrize(
    ("program", "reference", "weight", "expected"),
    [
        (ZERO, RIGHT, 0.5, (1 / 3 + codebleu(ZERO, RIGHT)) / 2),
        (ZERO, RIGHT, 0, 1 / 3),
        (ZERO, None, 0.5, 1 / 3),
        (RIGHT, RIGHT, 0.5, 1),
        (RIGHT, f"So:\n```python\n{RIGHT}\n```", 0.5, 1),
        (RIGHT + " +", RIGHT, 0.5, 0),
        ("# nothing", RIGHT, 0.5, 0),
    ],
)
def test_the_reward(tokenizer, program, reference, weight, expected):
    problem = doubling(solution=reference)
    with coder(tokenizer, [program]) as agent:
        path = asyncio.run(episode(agent, problem))
    assert asyncio.run(rewards.TestsReward(weight).score(problem, path)).value == pytest.approx(expected)


def test_evaluation_keeps_samples_apart_from_repairs_and_repairs_only_on_shown_tests(tokenizer):
    firsts, repairs = [RIGHT, HARD_CODED, ZERO, ZERO + "+1"], {f"{ZERO}+1\n": ZERO, f"{ZERO}\n": RIGHT}

    def say(request):
        prompt = tokenizer.decode(request.prompt_ids)
        return (
            next(new for old, new in repairs.items() if old in prompt) if "wrong" in prompt else firsts.pop()
        )

    with coder(tokenizer, say) as agent:
        figures = summarize(
            [asyncio.run(predict_programs(agent, doubling(), EvalConfig(samples=4, repairs=2)))]
        )
    names = ("pass_at_1", "pass_at_2", "solved_within_1", "solved_within_2", "shown_passed", "tool_calls")
    assert [figures[name] for name in names] == pytest.approx([1 / 4, 1 / 2, 2 / 4, 3 / 4, 2 / 4, 7 / 4])
    assert not {"em", "precision"} & figures.keys()


def test_generated_functions_have_real_bugs_and_held_out_templates(tokenizer):
    splits = generate_functions(FunctionsConfig(each=1))
    shapes = {
        name: {each.question.translate(dict.fromkeys(b"0123456789")) for each in rows}
        for name, rows in splits.items()
    }
    assert (len(shapes["test"]), shapes["test"] & (shapes["train"] | shapes["validation"])) == (60, set())
    with coder(tokenizer, []) as agent:
        for task in (problem.spec for problem in splits["test"][:25]):
            right, buggy = (
                asyncio.run(agent.env.try_out(task, code)) for code in (task.reference, task.buggy)
            )
            assert (right["solved"], buggy["shown_passed"], task.size) == (True, False, 6)
