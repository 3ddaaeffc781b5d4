"""The tree explorer, in headless Chromium at 1366 by 768."""

import asyncio
import random
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from raypipe.tree import Node, Tree
from tests.command import result_of
from tests.scripted import PROBLEM, episode, scripted_agent
from tests.stored_run import Written
from tests.tasks.conversation import episodes
from tests.templates import tokenizer_with

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

TURNS, LEAVES = 20, 30
MARKUP = '<img src="x.png" onerror="window.ran = 1">'


def long_tree(tokenizer):
    """Return a tree whose every third path is right, with forks from random inner nodes."""
    rng, tree = random.Random(0), Tree([Node(observation_ids=[7], info={"question": "Long?"})])
    for leaf in range(LEAVES):
        start = rng.choice(tree.inner_nodes())
        notes = [{"query": f"clue {turn} of {leaf}"} for turn in range(len(tree.path(start)), TURNS)]
        chain = [
            Node(None, tokenizer.encode(str(each)), [], [0], [], "stop", each | {"well_formed": True})
            for each in [*notes, {"answer": "Lyon" if leaf % 3 else "Paris"}]
        ]
        tree.nodes[tree.attach(start, chain)].kept = True
    return tree


def tree_of(path):
    tree = Tree(path[:1])
    tree.nodes[tree.attach(0, path[1:])].kept = True
    return tree


def chains(tokenizer, *answers):
    scripts = (["<search> France </search>", f"<answer> {answer} </answer>"] for answer in answers)
    return PROBLEM, [tree_of(asyncio.run(episode(scripted_agent(tokenizer, each)[0]))) for each in scripts]


class Shop(episodes.Shop):
    async def call(self, name, arguments):
        if arguments.get("item") == "ink":
            return episodes.ToolResult(MARKUP, is_error=True)
        return await super().call(name, arguments)


@pytest.fixture(scope="module")
def tree(tokenizer):
    return long_tree(tokenizer)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """A model's folder, and an episode in which Qwen3's template drops a thought."""
    tokenizer = tokenizer_with("qwen3", folder := tmp_path_factory.mktemp("qwen3"))
    first, _, last = episodes.texts_of("qwen3")
    broken = "<think>\nNow add.\n</think>\n\n<tool_call>\n{</tool_call><|im_end|>"
    return folder, *episodes.play(tokenizer, [first, broken, last], Shop())


@pytest.fixture(scope="module")
def pages(tmp_path_factory, model_folder, tokenizer, tree, chat):
    folder = tmp_path_factory.mktemp("pages")
    rounds = ("expansion.branches=1", f"expansion.rounds={LEAVES - 1}", "expansion.keep=null")
    run = Written(folder / "search", model_folder, "quickstart", *rounds)
    run.step((PROBLEM, [tree]), chains(tokenizer, "Paris", "Paris"))
    run.step(chains(tokenizer, "Paris", "Lyon", "I don't know"), chains(tokenizer, "Paris", "I don't know"))
    shop = Written(folder / "chat", chat[0], "shop", "model.chat_template=null")
    shop.step((episodes.PROBLEM, [tree_of(chat[1])]))
    return {"search": result_of("view", run.path)["path"], "chat": result_of("view", shop.path)["path"]}


@pytest.fixture(scope="module")
def browser(pages):  # After them, since Playwright keeps an event loop running.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, pages):
    page, troubles = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    yield lambda name, place="#tab=Trees": (page.goto(f"file://{pages[name]}{place}"), page)[1]
    assert (troubles, page.evaluate("window.ran"), page.locator("img").count()) == ([], None, 0)
    page.close()


def box(page, name):
    return page.locator(".node", has_text=re.compile(f"^{re.escape(name)},"))


def expect_chosen(page, name):
    expect(page.locator(".facts strong")).to_have_text(name)
    expect(box(page, name)).to_have_class(re.compile("chosen"))
    expect(box(page, name)).to_be_in_viewport(ratio=0.99)


def hidden_boxes(page):
    """Count the boxes that are not wholly inside both the drawing's frame and the window."""
    return page.locator(".viewport").evaluate(
        """frame => {
            const view = frame.getBoundingClientRect(), bottom = Math.min(view.bottom, innerHeight);
            const boxes = [...frame.querySelectorAll("rect")].map(rect => rect.getBoundingClientRect());
            return boxes.filter(box =>
                box.left < view.left || box.right > view.right || box.top < view.top || box.bottom > bottom
            ).length;
        }"""
    )


def turns_in(page, state=""):
    folds = page.locator(f".fold{state} title").all_text_contents()
    return page.locator(f".node{state}").count() + sum(int(each.split()[1]) for each in folds)


def test_a_long_tree_is_whole_on_the_screen_with_its_runs_folded_and_the_chosen_path_marked(visit, tree):
    last = len(tree.nodes) - 1
    page = visit("search", f"#tab=Trees&group=0&node=0.{last}")
    expect_chosen(page, f"0.0.{last}")
    assert (hidden_boxes(page), turns_in(page), turns_in(page, ".on-path")) == (0, last + 1, TURNS + 1)
    expect(page.locator(".node text", has_text=re.compile("✓ 1.00 Paris|✗ 0.20 Lyon"))).to_have_count(LEAVES)

    folds = page.locator(".fold").count()
    page.locator(".fold").first.click()
    expect(page.locator(".fold")).to_have_count(folds - 1)
    page.get_by_role("button", name="Unfold").click()
    assert (page.locator(".node").count(), hidden_boxes(page)) == (last + 1, 0)


@pytest.mark.slow
def test_a_tree_is_zoomed_at_the_pointer_and_dragged_without_choosing_a_node(visit, tree):
    page, name = visit("search"), f"0.0.{len(tree.nodes) - 1}"
    expect_chosen(page, "0.0.20")
    before = box(page, name).bounding_box()
    x, y = before["x"] + 3, before["y"] + before["height"] / 2
    page.mouse.move(x, y)
    page.mouse.wheel(0, -600)
    expect(box(page, name).locator(".score")).to_be_visible()
    zoomed = box(page, name).bounding_box()
    assert zoomed["height"] > 2 * before["height"] and hidden_boxes(page) > 0
    assert (
        zoomed["x"] < x < zoomed["x"] + zoomed["width"] and zoomed["y"] < y < zoomed["y"] + zoomed["height"]
    )

    page.mouse.down()
    page.mouse.move(x + 40, y + 20, steps=2)
    page.mouse.up()
    dragged = box(page, name).bounding_box()
    assert (dragged["x"] - zoomed["x"], dragged["y"] - zoomed["y"]) == pytest.approx((40, 20), abs=1)
    page.get_by_role("button", name="Fit").click()
    assert hidden_boxes(page) == 0
    expect_chosen(page, "0.0.20")


@pytest.mark.slow
def test_the_address_keeps_the_place_through_a_reload_and_going_back(visit):
    page = visit("search", "")
    page.get_by_role("tab", name="Trees").click()
    page.locator(".groups button", has_text="group 2").click()
    box(page, "2.1.1").click()
    page.get_by_role("tab", name="Recipe").click()
    page.reload()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Recipe")
    page.go_back()
    expect_chosen(page, "2.1.1")
    page.reload()
    expect_chosen(page, "2.1.1")
    page.get_by_label("last step").fill("2")
    for name in ("2.0.2", "0.0.20"):
        page.go_back()
        expect_chosen(page, name)
    page.go_back()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Learning")


@pytest.mark.slow
def test_an_id_finds_its_node_even_in_a_fold_and_an_address_that_is_not_held_says_so(visit):
    page = visit("search", "#tab=Trees&step=9&group=70&node=0.1")
    expect(page.locator(".absent")).to_contain_text(re.compile(r"names 70\.0\.1, .* --step 9"))
    expect(box(page, "0.0.22")).to_have_count(0)
    for name in ("0.0.22", "3.1.1"):
        page.get_by_placeholder("Search the text").fill(name)
        expect_chosen(page, name)
        expect(page.locator(".groups button")).to_have_count(1)
    expect(page.locator(".absent")).to_be_hidden()
    page.evaluate("location.hash = 'tab=Trees&group=1&node=1.0'")  # The search must not hide it.
    expect_chosen(page, "1.1.0")


@pytest.mark.slow
def test_the_filter_for_wrong_answers_greys_the_other_paths_and_no_wrong_one_is_grey(visit):
    page = visit("search", "#tab=Trees&group=2")

    def colour(name):
        fill = box(page, name).locator("rect").evaluate("rect => getComputedStyle(rect).fill")
        red, green, blue = map(int, re.findall(r"\d+", fill))
        return (
            "grey"
            if max(red, green, blue) - min(red, green, blue) < 10
            else "red"
            if red > green
            else "green"
        )

    assert [colour("2.0.2"), colour("2.1.2")] == ["green", "red"]
    page.get_by_label("outcome").select_option("wrong answers")
    expect(page.locator(".groups .faint")).to_have_text(["step 1, group 0", "step 2, group 2"])
    expect_chosen(page, "2.1.2")
    assert [colour(f"2.{tree}.2") for tree in range(3)] == ["grey", "red", "grey"]
    for tree, sign in enumerate("✓✗∅"):
        expect(box(page, f"2.{tree}.2").locator(".kind").first).to_contain_text(sign)


@pytest.mark.slow
def test_the_list_and_the_tree_work_from_the_keyboard(visit):
    page = visit("search")
    page.get_by_label("malformed").focus()
    for keys, name in [
        ("Tab ArrowDown", "1.0.2"),
        ("End ArrowDown ArrowUp", "2.0.2"),
        ("Tab Tab Tab Tab Tab ArrowDown ArrowLeft", "2.1.1"),
        ("ArrowUp ArrowRight", "2.0.2"),
    ]:
        for key in keys.split():
            page.keyboard.press(key)
        expect_chosen(page, name)


@pytest.mark.slow
def test_a_fork_says_why_it_is_there(visit, tree):
    page, parent = visit("search", "#tab=Trees&group=0&node=0.22"), tree.nodes[21].parent
    reason = "Round 1 of 29 drew its place at random from 20 nodes"
    expect(page.locator(".facts")).to_contain_text(f"At 0.0.{parent}. {reason}")
    box(page, f"0.0.{parent}").click()
    expect(page.locator(".facts")).to_contain_text(f"fork to 0.0.21{reason}")


@pytest.mark.slow
def test_a_chat_is_shown_as_turns_with_its_calls_and_where_its_context_was_rewritten(visit, chat):
    page, (_, path, _) = visit("chat"), chat
    roles = ["user", "assistant, turn 1", "assistant, turn 2", "user", "assistant, turn 3"]
    expect(page.locator(".message > .faint")).to_have_text(roles)
    expect(page.locator(".call")).to_have_text(["priceitem: penresult3", f"priceitem: inkerror{MARKUP}"])
    expect(page.locator(".thought")).to_have_text(["Two prices.", "Now add.", "Done."])

    before = sum(len(node.action_ids + node.observation_ids) for node in path[:2]) + len(path[2].action_ids)
    rewrite = f"The first {path[2].context_kept:,} of its {before:,} tokens stayed"
    expect(page.locator(".message:has-text('turn 2') + .rewrite")).to_contain_text(rewrite)
    expect(page.locator(".node", has_text="✂")).to_have_text([re.compile(r"^0\.0\.2,")])
    page.get_by_label("as tokens").check()
    expect(page.locator(".text .wrote").first).to_have_text(episodes.texts_of("qwen3")[0])
    expect(page.locator(".rewrite")).to_contain_text(rewrite)
