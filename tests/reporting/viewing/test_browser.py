"""The page, in headless Chromium."""

import asyncio
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from raypipe.config.method import ThompsonConfig
from raypipe.evaluation.predictions import Prediction
from raypipe.problem import Passage, Problem
from raypipe.tasks.code.thompson import Thompson
from raypipe.tree import Tree
from tests.command import result_of
from tests.scripted import episode, scripted_agent
from tests.scripted_code import HARD_CODED, RIGHT, ZERO, coder, doubling
from tests.stored_run import Written

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

IN_A_PASSAGE = '</script><script>window.ran = 1</script><!-- <img src="x.png" onerror="window.ran = 1">'
IN_AN_ANSWER = "<b onclick=ran=1>Lyon</b> &amp;"
IN_A_NAME = "<i>mine</i>"


def chains(tokenizer, question, *scripts):
    problem, trees = Problem("quiz", "7", question, ("Paris",)), []
    for script in scripts:
        agent, _ = scripted_agent(tokenizer, script, [Passage("0", "France", IN_A_PASSAGE)])
        root, *turns = asyncio.run(episode(agent, problem))
        trees.append(tree := Tree([root]))
        tree.nodes[tree.attach(0, turns)].kept = True
    return problem, trees


def answering(*texts):
    rows = zip(("Capital?", "Largest city?"), texts, strict=True)
    return [Prediction("d", "0", question, ["Paris"], text, searches=["<u>q</u>"]) for question, text in rows]


@pytest.fixture(scope="module")
def pages(tmp_path_factory, model_folder, tokenizer):
    folder = tmp_path_factory.mktemp("pages")
    run = Written(folder / "search", model_folder, "quickstart", f"run.name={IN_A_NAME}")
    right, wrong = (
        ["<search> France </search>", "<answer> Paris </answer>"],
        [f"<answer>{IN_AN_ANSWER}</answer>"],
    )
    run.evaluate(answering(IN_AN_ANSWER, "Paris"), em=0.5, accuracy=0.5, intervals={"em": [0.25, 0.75]})
    run.step(chains(tokenizer, "Capital?", right, wrong))
    run.step(
        chains(tokenizer, "Abstains?", wrong, ["<answer> I don't know </answer>"]),
        chains(tokenizer, "Rambles?", wrong, ["Hm. <answer> Nice </answer>"]),
    )
    run.evaluate(answering("Paris", "Paris"), em=1.0, accuracy=1.0, intervals={"em": [0.9, 1.0]})
    other = Written(folder / "other", model_folder, "quickstart-grpo")
    other.step(chains(tokenizer, "Other?", right, wrong))
    other.evaluate(answering("Rome", "Paris"), em=0.5, accuracy=0.5)

    code, problem = Written(folder / "code", model_folder, "tgpr-functions"), doubling(buggy=ZERO)
    with coder(tokenizer, [HARD_CODED, "def f(x:", RIGHT, ZERO]) as agent:
        search = Thompson(ThompsonConfig(children=2, budget=2, selection="greedy"))
        code.step((problem, asyncio.run(search.grow(agent, problem, 0))))
    return {
        "search": result_of("view", run.path)["path"],
        "sample": result_of("view", run.path, "--groups=2", "--out", folder / "sample.html")["path"],
        "code": result_of("view", code.path)["path"],
        "both": result_of("compare", run.path, other.path, "--out", folder / "both.html")["path"],
    }


@pytest.fixture(scope="module")
def browser(pages):  # After them, since Playwright keeps an event loop running.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, pages):
    page, troubles = browser.new_page(viewport={"width": 1400, "height": 800}, offline=True), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

    def opened(name, tab):
        page.goto(f"file://{pages[name]}")
        page.get_by_role("tab", name=tab).click()
        return page

    yield opened
    assert (troubles, page.evaluate("window.ran"), page.locator("img, b, i, u").count()) == ([], None, 0)
    page.close()


def test_markup_in_a_passage_and_in_an_answer_is_shown_as_text(visit):
    page = visit("search", "Trees")
    expect(page.locator("h1")).to_have_text(IN_A_NAME)
    page.locator(".node", has_text="search").click()
    expect(page.locator(".text .wrote")).to_have_text("<search> France </search>")
    expect(page.locator(".text .given").last).to_contain_text(IN_A_PASSAGE)
    page.locator(".node", has_text="onclick").click()
    expect(page.locator(".text .wrote")).to_have_text(f"<answer>{IN_AN_ANSWER}</answer>")
    for fact in ("reward0.20", "well_formed 1.00", "advantage-0.71", "version 0"):
        expect(page.locator(".facts")).to_contain_text(fact)

    page.get_by_role("tab", name="Before and after").click()
    page.get_by_label("questions", exact=True).select_option("better in step 2: wrong to right")
    expect(page.locator(".answers strong")).to_have_text([IN_AN_ANSWER, "Paris"])


def test_each_filter_keeps_the_groups_that_have_such_a_path(visit):
    page = visit("search", "Trees")
    listed = page.locator(".groups .question")
    expect(listed).to_have_text(["Capital?", "Abstains?", "Rambles?"])
    for box, question in (("abstained", "Abstains?"), ("malformed", "Rambles?")):
        page.get_by_label(box).check()
        expect(listed).to_have_text([question])
        page.get_by_label(box).uncheck()
    for name, value, questions in [
        ("first step", "2", ["Abstains?", "Rambles?"]),
        ("lowest reward", "0.9", ["Capital?"]),
        ("highest reward", "0.15", ["Rambles?"]),
        ("text", "no such (words", []),
        ("text", "WINDOW.ran", ["Capital?"]),
    ]:
        page.get_by_label(name).fill(value)
        expect(listed).to_have_text(questions)
        if value == "WINDOW.ran":
            expect(page.locator("mark")).to_have_text(["window.ran"] * 2)
        page.get_by_label(name).fill("")
    expect(page.locator(".count")).not_to_contain_text("sample")
    expect(visit("sample", "Trees").locator(".count")).to_contain_text("a sample: 2 of 3 groups")


def test_the_charts_show_the_intervals_and_where_the_time_went(visit):
    page = visit("search", "Learning")
    plot = page.locator(".card", has_text="exact match").locator(".js-plotly-plot")
    assert plot.evaluate("plot => plot.data.map(trace => trace.y)") == [[0.75, 1, 0.9, 0.25], [0.5, 1]]
    page.get_by_role("tab", name="Time").click()
    plot = page.locator(".card", has_text="learner: seconds").locator(".js-plotly-plot")
    assert plot.evaluate("plot => plot.data.map(trace => trace.y[0])") == [6, 3, 1]
    expect(page.locator("section:visible .figures strong")).to_have_text(
        ["10.0 s", "80%", "0%", "0.00", "33%", "75%"]
    )


def test_a_program_is_shown_with_its_diff_its_tests_and_the_draw_that_chose_its_parent(visit):
    page = visit("code", "Trees")
    page.locator(".node", has_text="3 of 3").click()
    expect(page.locator(".removed")).to_have_text("-    return 22")
    expect(page.locator(".added")).to_have_text("+    return 2 * x")
    expect(page.locator(".detail")).to_contain_text("It passes 3 of 3 tests")
    # Its parent passes a third of the tests, and unlike the start had not yet failed.
    expect(page.locator(".facts")).to_contain_text("\u03b1 1.67, β 2.33, drew θ 0.42, at depth 1")


def test_a_comparison_has_each_runs_curve_trees_and_answers(visit):
    page = visit("both", "Learning")
    expect(page.locator(".js-plotly-plot").first.locator(".legendtext")).to_have_text(
        [IN_A_NAME, "quickstart-grpo"]
    )
    page.get_by_role("tab", name="Trees").click()
    page.get_by_label("run").select_option("quickstart-grpo, seed 0")
    expect(page.locator(".groups .question")).to_have_text(["Other?"])
    page.get_by_role("tab", name="Answers").click()
    expect(page.locator(".answers strong")).to_have_text(["Paris", "Rome", "Paris", "Paris"])
