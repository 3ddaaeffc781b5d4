"""The headlines, the Time tab, the answers' filters and a comparison's verdict, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from raypipe.config.loading import load_recipe
from raypipe.evaluation.history import history_entry
from raypipe.evaluation.predictions import Prediction
from raypipe.reporting.viewing import answers
from raypipe.store.directory import RunDirectory
from raypipe.tasks.families import make_task
from tests.command import result_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]

MARKUP = "<b>hard</b>"
STEP = {"time/step_s": 10, "time/learn_s": 2, "time/wait_s": 7, "time/held_back_s": 1, "time/blocked_s": 1}
STEP |= {"time/evaluating_s": 10, "time/generation_s": 2, "time/tools_s": 5, "time/judging_s": 0}
STEP |= {"rollout/groups": 4, "rollout/flat_groups": 0.25, "flow/staleness_mean": 0, "flow/staleness_max": 0}
STEP |= {"rollout/generated_tokens": 400, "rollout/flat_tokens": 150, "flow/skipped": 3}
STEP |= {"learner/packed_tokens": 100, "learner/path_tokens": 400}


def answered(right, questions=range(200), dataset="d", failed=(), wrong="no"):
    return [
        Prediction(dataset, "", f"{dataset} {n}?", ["the red fox"], error="down")
        if n in failed
        else Prediction(dataset, "", f"{dataset} {n}?", ["the red fox"], *said)
        for n in questions
        for said in [("the red fox", 1, 1) if n in right else (wrong, 0, 0)]
    ]


def programs(*scores):
    """Each is a problem's pass@1, and the share of its samples that are solved after a repair."""
    return [
        Prediction(
            "d", "", f"p{n}", [], "pass", None, None, None, {"pass_at_1": at_once, "solved_within_1": later}
        )
        for n, (at_once, later) in enumerate(scores)
    ]


def store(folder, *evaluations, source="quickstart", seed=0, is_old=False, lines=(), **more):
    """Write a finished run with an evaluation at step 0, and one at step 2 if it is given."""
    directory, recipe, history = RunDirectory(str(folder)), load_recipe(source, [f"run.seed={seed}"]), []
    for step, predictions in zip((0, 2), evaluations, strict=False):
        directory.write_predictions("test", step, predictions)
        first = evaluations[0] if step else None
        history.append(history_entry(step, predictions, first, make_task(recipe).metrics))
    if is_old:
        del history[-1]["paired"]
    summary = {"format": 1, "job": "train", "status": "finished", "steps": 2, "eval": history, "seconds": 60}
    summary |= {"dir": str(folder), "dropped": {}, "mlflow": {"uri": "u"}} | more
    directory.write_config(recipe)
    directory.write_summary(summary)
    directory.write_metrics(lines or [{"step": step} for step in range(3)])
    return summary


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": 1366, "height": 768}, offline=True)


@pytest.fixture
def show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    troubles = []

    def note(error):
        troubles.append(error)

    def shown(tab, *command):
        page.goto(f"file://{result_of(*command)['path']}#tab={tab}")
        return page

    page.on("pageerror", note)
    yield shown
    page.remove_listener("pageerror", note)
    assert (troubles, page.locator("b").count()) == ([], 0)


def rows_under(page, title):
    rows = page.locator(f"h2:text-is('{title}') + .card tr")
    return [row.split("\t") for row in rows.all_inner_texts()][1:]


@pytest.mark.parametrize("is_old", [False, True])
def test_with_failed_questions_both_ends_are_on_the_rest_and_a_warning_says_so(show, is_old):
    # The 50 that fail were all wrong at first, so the first end is 70 of 150 and not 70 of 200.
    store("run", answered(range(70)), answered(range(80), failed=range(150, 200)), is_old=is_old)
    page = show("Learning", "view", "run")
    expect(page.locator("h2").first).to_have_text("From step 0 to step 2, on the same 150 test questions")
    headline = page.locator(".figures .card", has_text="exact match")
    expect(headline).to_contain_text("0.467 → 0.533improved: +0.067 (95% interval +0.0")
    expect(page.locator(".warning")).to_contain_text("At step 2, 50 of 200 questions failed.")


def test_a_dataset_that_fell_is_shown_beside_the_pooled_rise(show):
    before = answered(range(20), range(100), "easy") + answered(range(30), range(50), MARKUP)
    after = answered(range(80), range(100), "easy") + answered(range(10), range(50), MARKUP)
    store("run", before, after)
    page = show("Learning", "view", "run")
    expect(page.locator(".figures strong").first).to_have_text("0.333 → 0.600")
    easy, hard = (" ".join(row) for row in rows_under(page, "Each dataset"))
    assert easy.startswith("easy 100 0.200 → 0.800\nimproved: +0.600")
    assert hard.startswith(f"{MARKUP} 50 0.600 → 0.200\ngot worse: -0.400")
    expect(page.locator(".warning")).to_contain_text(f"On {MARKUP}, F1 got worse: -0.400")


def test_the_time_tab_accounts_for_the_whole_run_and_names_the_bottleneck(show):
    lines = [{"step": 0, "time/elapsed_s": 5}, {"step": 1, "time/elapsed_s": 15} | STEP]
    lines.append({"step": 2, "time/elapsed_s": 37, "spent/generated_tokens": 1000} | STEP)
    signs = [{"step": step, "sign": "gradient"} for step in (1, 2)]
    rollbacks = [{"from": 2, "to": 1, "cause": "a role died"}]
    store("run", lines=lines, seconds=50, rollbacks=rollbacks, warnings=signs, dropped={MARKUP: 1, "x": 2})

    page = show("Time", "view", "run")
    # An evaluation ran throughout, but it kept the generators from sampling for only a second of each step.
    expect(page.locator(".lead")).to_have_text("The bottleneck is tools.")
    expect(page.locator(".figures .card", has_text="generators sampling")).to_contain_text("80%")
    assert rows_under(page, "Where the time went") == [
        ["start-up and any warm start", "5.0", "10%"],
        ["learning", "4.0", "8%"],
        ["waiting for groups", "14.0", "28%"],
        ["publishing and checkpoints", "2.0", "4%"],
        ["restarts, and steps that were rolled back", "12.0", "24%"],
        ["the last evaluation and checkpoint", "13.0", "26%"],
        ["the whole run", "50.0", "100%"],
    ]
    useful, flat, untrained = rows_under(page, "Where the sampled tokens went")
    assert (useful[1:], flat[1:]) == (["500", "50%"], ["300", "30%"])
    assert untrained == ["groups that were never trained (3 skipped)", "200", "20%"]

    plot = page.locator(".js-plotly-plot").first
    assert plot.evaluate("plot => plot.layout.shapes.map(each => [each.x0, each.x1])") == [[1.5, 2.5]]
    warnings = page.locator(".warning:visible")
    expect(warnings).to_contain_text(
        ["Steps 1, 2: The gradient", "Step 2 was rolled back, because a role died."]
    )
    expect(warnings).to_have_count(2)
    page.get_by_text("2 more warnings").click()
    expect(warnings).to_have_count(4)


def test_a_bottleneck_that_one_long_step_decides_is_set_beside_the_usual_one(show):
    usual, long = {"time/learn_s": 9, "time/wait_s": 0}, {"time/step_s": 100, "time/wait_s": 97}
    store("run", lines=[{"step": n} | STEP | each for n, each in enumerate([long, usual, usual], 1)])
    page = show("Time", "view", "run")
    expect(page.locator(".lead")).to_have_text("The bottleneck is tools.")
    expect(page.locator(".notes:visible")).to_contain_text("In 2 of the 3, it was learning.")


def test_steps_that_were_rolled_back_to_the_start_are_not_called_a_warm_start(show):
    lines = [{"step": 0, "time/elapsed_s": 505}, {"step": 1, "time/elapsed_s": 515} | STEP]
    store("run", lines=lines, seconds=515, rollbacks=[{"from": 49, "to": None, "cause": "a role died"}])
    first, *_ = rows_under(show("Time", "view", "run"), "Where the time went")
    assert first == ["start-up, and all before the run began again", "505.0", "98%"]


def test_better_and_worse_have_every_answer_that_turned_even_in_a_sample(show, monkeypatch):
    monkeypatch.setattr(answers, "_MAX_QUESTIONS", 10)
    # "red" raises F1 for every answer that is still wrong.
    store("run", answered(range(3)), answered(range(2, 22), wrong="red"))
    page = show("Before and after", "view", "run")
    for choice, questions in [
        ("better in step 2: wrong to right", range(3, 22)),
        ("worse in step 2: right to wrong", range(2)),
    ]:
        page.get_by_label("questions", exact=True).select_option(choice)
        expect(page.locator(".answers td:first-child")).to_contain_text([f"d {n}?" for n in questions])
        expect(page.locator(".answers td:first-child")).to_have_count(len(questions))
        expect(page.locator(".count")).not_to_contain_text("sample")
    expect(page.locator(".answers")).to_contain_text("wrong by exact match, F1")
    page.get_by_label("questions", exact=True).select_option("right in none")
    expect(page.locator(".count")).to_contain_text("the page holds 10 of the 178 such questions")


def test_right_in_none_has_only_the_problems_that_no_program_solved(show):
    before, after = programs((0, 0), (0.5, 0.5), (0, 0)), programs((0, 0), (0.5, 0.5), (0, 0.5))
    store("run", before, after, source="tgpr-functions")
    page = show("Before and after", "view", "run")
    page.get_by_label("questions", exact=True).select_option("right in none")
    expect(page.locator(".answers td:first-child")).to_have_text(["p0"])


def test_two_runs_of_one_recipe_keep_their_own_scores_and_are_said_to_be_grouped(show):
    for seed, right in enumerate([198, 124]):
        store(f"seed-{seed}", answered([]), answered(range(right)), seed=seed)
    page = show("Learning", "compare", "seed-0", "seed-1")
    expect(page.locator(".notes")).to_be_in_viewport(ratio=1)
    expect(page.locator(".notes")).to_contain_text(
        "The 2 runs of quickstart have the same settings, so they were grouped"
    )
    expect(page.locator(".notes")).to_contain_text("0.990 (seed 0), 0.620 (seed 1)")
    assert [(row[3], row[-1]) for row in rows_under(page, "Each run")] == [
        ("0.990", "seed-0"),
        ("0.620", "seed-1"),
    ]


def test_a_comparison_begins_with_which_is_better_and_whether_that_is_clear(show):
    for source, right in [
        ("quickstart", range(100)),
        ("quickstart-grpo", range(60)),
        ("lora", range(9, 111)),
    ]:
        store(source, answered([]), answered(right), source=source)
    page = show("Learning", "compare", "quickstart", "quickstart-grpo", "lora")
    expect(page.locator("section:visible > *").first).to_have_class("card notes")
    expect(page.locator(".notes")).to_be_in_viewport(ratio=1)
    clear, unclear = page.locator(".lead").all_inner_texts()
    assert clear.startswith("quickstart is better than quickstart-grpo:") and "excludes zero." in clear
    assert "0.500 against 0.300. The lead is 0.200, and its 95% interval (+0.1" in clear
    assert unclear.startswith("No clear difference between lora and quickstart:")
    assert "0.510 against 0.500" in unclear and unclear.endswith(
        "includes zero. This rests on all 200 questions."
    )


def test_a_comparison_warns_of_a_dataset_on_which_the_other_recipe_is_better(show):
    for source, easy, hard in [("quickstart", 20, 30), ("quickstart-grpo", 80, 10)]:
        results = answered(range(easy), range(100), "easy") + answered(range(hard), range(50), MARKUP)
        store(source, results, source=source)
    page = show("Learning", "compare", "quickstart", "quickstart-grpo")
    expect(page.locator(".lead")).to_contain_text("quickstart-grpo is better than quickstart")
    expect(page.locator(".warning", has_text="unlike")).to_have_text(
        f"On {MARKUP}, unlike on all the questions together, quickstart is better than quickstart-grpo: "
        "its F1 is higher by 0.400."
    )
