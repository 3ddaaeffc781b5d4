import asyncio
import itertools
import json
import re
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from raypipe.config.loading import load_recipe
from raypipe.plugins import Problem, rehearse
from raypipe.store.stored import StoredRun
from raypipe.tree import tokens_of
from raypipe.util.errors import InputError, Outage
from tests.command import refusal_of, result_of
from tests.tasks.stateful.playing import PROBLEM, actions_of, grown, shared_turns, task_of

FILE = str(Path(__file__).with_name("counters.py"))
LEDGER = SimpleNamespace(__spec__=SimpleNamespace(origin=None))


@pytest.fixture
def ledger(monkeypatch):
    """Afterwards, checks that each object was closed exactly once."""
    monkeypatch.setitem(sys.modules, "ledger", LEDGER)
    vars(LEDGER).update(made=[], closed=[], steps=[], release=threading.Event())
    yield LEDGER
    LEDGER.release.set()
    assert Counter(LEDGER.closed) == Counter(LEDGER.made)


@pytest.fixture
def task(model_folder, ledger):
    return lambda name, *overrides, **env: task_of(
        model_folder, {"file": FILE, "name": name} | env, *overrides
    )


def totals(start, path):
    return list(itertools.accumulate(map(int, actions_of(path)), initial=start))[1:]


@pytest.mark.parametrize("name", ["Counter", "Forking", "Async"])
def test_every_path_of_a_tree_has_the_reward_of_its_own_actions(task, tokenizer, ledger, name):
    made = task(name, "expansion.rounds=3")
    group = asyncio.run(grown(made, tokenizer))
    paths, cost = group.kept_paths(), made.cost(group.nodes())
    assert [path[-1].reward for path in paths] == [sum(totals(3, path)) for path in paths]
    assert len(paths) == 14 and shared_turns(group) > 0
    assert cost["replayed_steps"] == (shared_turns(group) if name == "Counter" else 0)
    assert sum(map(str.isdigit, ledger.steps)) == cost["env_steps"] + cost["replayed_steps"]


def test_an_episode_is_the_chat_that_the_template_writes_and_ends_at_the_turn_limit(task, tokenizer, ledger):
    made = task("Forking", "expansion.kind=chains", max_turns=2, instructions="Add <|eos|>.")
    path = asyncio.run(grown(made, tokenizer, "5")).kept_paths()[0]
    turns = ["system\nAdd <|eos|>.", "user\nStart at 3.", "assistant\n5", "user\nNow 8.", "assistant\n5"]
    assert tokenizer.decode(tokens_of(path)) == "".join(f"<|start|>{turn}<|eos|>" for turn in turns)
    assert tokens_of(path).count(min(tokenizer.eos_ids)) == 5
    assert (path[-1].reward, path[-1].finish_reason, len(ledger.made)) == (8 + 13, "turn_limit", 4)


def test_an_environment_that_ignores_its_seed_gets_chains_and_the_plan_says_so(
    task, tokenizer, model_folder, tmp_path
):
    group = asyncio.run(grown(task("Unseeded"), tokenizer))
    assert (len(group.trees), shared_turns(group)) == (6, 0)
    for path in group.kept_paths():
        assert path[-1].reward == sum(totals(int(path[0].info["messages"][0]["content"][-2]), path))
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"model: {{name: {model_folder}}}\nenv: {{kind: stateful, file: {FILE}, name: Unseeded}}"
    )
    plan = "plan", recipe, f"run.dir={tmp_path}/run", "env.max_context_tokens=1024"
    assert "trained with 6 chains" in result_of(*plan)["warnings"][0]
    assert result_of(*plan, "env.name=Counter")["warnings"] == []
    assert "need advantage=group" in refusal_of(*plan, "advantage=tree")


def test_a_replay_that_differs_only_in_a_reward_turns_the_group_into_chains(task, tokenizer, capsys):
    made = task("Noisy", "expansion.rounds=3")
    assert made.warnings([PROBLEM]) == []
    group = asyncio.run(grown(made, tokenizer))
    assert (shared_turns(group), made.cost(group.nodes())["fallback_chains"]) == (0, 14)
    assert all(leaf.reward == leaf.info["paid"] for leaf in group.kept_leaves())
    assert "another observation or reward at turn 1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Counter", "Forking", "Async"])
def test_an_error_is_no_reward_and_everything_is_closed(task, tokenizer, ledger, name):
    with pytest.raises(ValueError, match="broken"):
        asyncio.run(grown(task(name, options={"fault": "raise"}), tokenizer))
    assert len(ledger.closed) > 2


def test_a_step_that_hangs_is_an_outage_and_is_still_closed(task, tokenizer, ledger, monkeypatch):
    monkeypatch.setattr("raypipe.tasks.user_code.calls._QUICK_S", 0.05)
    with pytest.raises(Outage, match=r"`step` of the plug-in .* did not return within 0\.5 s"):
        asyncio.run(grown(task("Forking", "flow.lease_s=1", options={"fault": "hang"}), tokenizer))
    assert len(ledger.closed) > 2


def test_an_object_that_was_being_made_when_its_group_was_cancelled_is_closed(task, tokenizer, ledger):
    async def cancel():
        growing = asyncio.create_task(grown(task("SlowToMake", "expansion.kind=chains"), tokenizer))
        async with asyncio.timeout(20):
            while len(ledger.made) < 4:
                await asyncio.sleep(0.01)
        growing.cancel()
        asyncio.get_running_loop().call_later(0.05, ledger.release.set)
        await asyncio.wait([growing])
        return growing.cancelled(), len(ledger.closed)

    assert asyncio.run(cancel()) == (True, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reset": "('Go.', {})"}, "`reset` .* not a text, or a list of chat messages"),
        ({"step": "('On.', 1.0, False)"}, "`step` .* not a Reply"),
        ({"step": "Reply('On.', reward=float('nan'))"}, "reward is a finite number"),
        ({"step": "Reply('On.', reward=None)"}, "reward is a finite number"),
        ({"step": "Reply('On.', done='no')"}, "True or False"),
        ({"step": "Reply([{'content': 'On.'}])"}, "observation is a text"),
        ({"step": "Reply('On.', notes={'a': {1}})"}, "notes JSON can hold"),
        ({"fork": True}, "`fork` .* not a new environment"),
        ({"size": 3}, "unexpected keyword argument 'size'"),
    ],
)
def test_a_bad_result_is_refused_with_its_cause(task, tokenizer, options, cause):
    with pytest.raises(InputError, match=cause):
        asyncio.run(grown(task("Wrong", options=options), tokenizer))


def test_numpy_values_are_taken_and_a_note_may_have_any_name(task, tokenizer):
    step = "Reply('On.', reward=np.float32(0.5), done=np.False_, notes={'calls': np.int64(3)})"
    made = task("Wrong", options={"step": step}, max_turns=2)
    group = asyncio.run(grown(made, tokenizer))
    assert {(leaf.reward, leaf.info["calls"]) for leaf in group.kept_leaves()} == {(1, 3)}
    assert made.cost(group.kept_paths()[0])["tool_calls"] == 1


def test_a_note_named_like_one_of_our_fields_is_kept_beside_it(task, tokenizer):
    notes = {"reward": 9, "messages": "unread", "state_id": "s1", "replayed_steps": -1}
    made = task("Wrong", options={"step": f"Reply('On.', reward=0.5, notes={notes})"}, max_turns=2)
    for leaf in asyncio.run(grown(made, tokenizer)).kept_leaves():
        assert (leaf.reward, leaf.info["reward"], leaf.info["own_notes"]) == (1, 0.5, notes)


def test_a_recipe_that_extends_the_quickstart_is_told_all_that_it_must_change(tmp_path):
    (recipe := tmp_path / "own.yaml").write_text(
        f"extends: quickstart\nenv: {{kind: stateful, file: {FILE}}}"
    )
    with pytest.raises(InputError, match=r"reward.kind=answer \(set it to sum\), data.world, warm_start"):
        load_recipe(str(recipe))
    assert load_recipe(str(recipe), ["reward.kind=sum", "data.world=null", "warm_start=null"]).data.seeds


def test_a_row_needs_no_question_and_each_episode_has_its_own_copy(task, tokenizer, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"Items": [0, n]}) + "\n" for n in range(20)))
    made = task("Row", f"data.train={tmp_path}/rows.jsonl")
    splits = made.load_splits()
    assert (len(splits["train"]), len(splits["validation"])) == (19, 1)
    group = asyncio.run(
        grown(made, tokenizer, problem=next(each for each in splits["train"] if each.id == "3"))
    )
    assert {path[0].info["messages"][0]["content"] for path in group.kept_paths()} == {"Take 3."}


def test_a_reward_plug_in_replaces_the_sum(task, tokenizer, tmp_path):
    last = "class Last:\n    def score(self, problem, episode):\n        return episode.notes[-1]['reward']\n"
    (tmp_path / "last.py").write_text(last)
    group = asyncio.run(
        grown(task("Counter", f"reward={{kind: plugin, file: {tmp_path}/last.py}}"), tokenizer)
    )
    assert all(path[-1].reward == totals(3, path)[-1] for path in group.kept_paths())


@pytest.fixture
def cart(tmp_path, monkeypatch, model_folder):
    page = (Path(__file__).parents[3] / "docs/stateful.md").read_text()
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return [f"model.name={model_folder}", "env.max_context_tokens=1024"]


def test_the_manuals_cart_pays_each_branch_for_what_is_in_its_own_database(cart):
    def shop(text, rng):
        wanted = re.search(r"Buy (\w+) and (\w+)", text).groups()
        return rng.choice([f"add {item}" for item in wanted] * 3 + [f"remove {wanted[0]}", "pay", "pay"])

    group = rehearse("cart.yaml", Problem("seeds", "0", "", ()), shop, [*cart, "expansion.rounds=5"])
    for path in group.kept_paths():
        actions = actions_of(path)
        last_verbs = [*dict(action.split()[::-1] for action in actions if action != "pay").values()]
        paid = actions[-1] == "pay"
        assert path[-1].reward == pytest.approx(
            (paid and last_verbs == ["add"] * 2) - 0.01 * (len(actions) - paid)
        )
    assert shared_turns(group) > 0 and {round(leaf.reward) for leaf in group.kept_leaves()} == {0, 1}


def test_the_manuals_cart_trains_and_evaluates_with_no_data_file(cart, no_ray):
    small = (
        "run.steps=1",
        "flow.groups_per_step=2",
        "env.max_turns=3",
        "env.max_action_tokens=2",
        "eval.limit=2",
    )
    summary = result_of("train", "cart.yaml", *cart, *small, "run.dir=run")
    run = StoredRun("run")
    assert [each["reward"] for each in summary["eval"]] == pytest.approx([-0.03] * 2)
    assert (run.metrics()[1]["reward/mean"], run.metrics()[1]["rollout/paths"]) == (pytest.approx(-0.03), 12)
    assert run.metrics()[1]["rollout/env_steps"] < 12 * 3


def test_held_out_problems_have_seeds_that_training_never_gets(task, tokenizer):
    made = task("Counter", "data.seeds={train: 5, validation: 5, test: 5}", "expansion.kind=chains")
    problems = [problem for split in made.load_splits().values() for problem in split]
    groups = [asyncio.run(grown(made, tokenizer, problem=problem)) for problem in problems]
    seeds = [{tree.nodes[0].info["seed"] for tree in group.trees} for group in groups]
    assert [len(each) for each in seeds] == [1] * 15 and len(set.union(*seeds)) == 15
