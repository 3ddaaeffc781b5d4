"""Mixes: their order, their metrics, their recipes, and the example of docs/mixes.md."""

import json
import pickle
import re
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe
from raypipe.data.mixing import into_mix, member_of
from raypipe.evaluation.bootstrap import intervals_of
from raypipe.evaluation.metrics import require_results, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.flow.order import MixedOrder
from raypipe.launch.inputs import load_inputs
from raypipe.launch.retention import best_step
from raypipe.plugins import rehearse
from raypipe.problem import Problem
from raypipe.store.directory import public_values
from raypipe.store.stored import StoredRun
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError, RunError
from tests.audit import lines
from tests.command import refusal_of, result_of
from tests.reporting.viewing.test_content import content_of

PAGE = Path(__file__).parents[3] / "docs/mixes.md"


@pytest.fixture
def example(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = PAGE.read_text()
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", page, re.DOTALL):
        model = f"model: {{name: {model_folder}, precision: fp32, device: cpu}}\n"
        Path(name).write_text(text + model * name.endswith(".yaml"))
    Path("sums.jsonl").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])


def test_tickets_follow_the_weights_and_each_task_has_whole_epochs():
    weights, sizes = {"a": 0.7, "b": 0.2, "c": 0.1}, {"a": 7, "b": 50, "c": 3}
    problems = [
        problem
        for name, size in sizes.items()
        for problem in into_mix(name, (Problem("d", str(n), "?", ()) for n in range(size)))
    ]
    order, counts, epochs = MixedOrder(problems, 0, weights), Counter(), {}
    for ticket in range(1500):
        problem, epoch = order[ticket]
        counts[name := member_of(problem.dataset)] += 1
        epochs.setdefault((name, epoch), []).append(int(problem.id))
        assert all(abs(counts[each] - weight * (ticket + 1)) <= 1 for each, weight in weights.items())
    assert all(sorted(ids) == list(range(sizes[name])) for (name, _), ids in epochs.items())
    assert MixedOrder(problems, 0, weights)[777] == order[777]
    assert MixedOrder(problems, 0, weights | {"c": 0.2}).identity != order.identity


def test_the_reward_is_weighted_by_task_and_not_by_the_number_of_questions():
    def rows(task, weight, rewards, **fields):
        return [Prediction(f"{task}/d", "", "", [], reward=r, mix_weight=weight, **fields) for r in rewards]

    predictions = rows("a", 3, [1.0] * 10, em=1.0) + rows("b", 1, [0.0, 0.4] * 45, em=None)
    found = summarize(predictions)
    assert [found[name] for name in ("reward", "a/reward", "b/reward", "a/em")] == pytest.approx(
        [0.8, 1, 0.2, 1]
    )
    assert "b/em" not in found
    # Only b varies. Its mean has a standard error of 0.2 / sqrt(90), and a quarter of the weight.
    margin = 1.96 * 0.2 / 90**0.5 / 4
    assert intervals_of(predictions)["reward"] == pytest.approx([0.8 - margin, 0.8 + margin], abs=0.002)
    with pytest.raises(RunError, match="All 2 questions of the task c"):
        require_results(predictions + rows("c", 1, [None, None], error="down"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "env.tasks.sums.env.max_turn=2",
            "env.tasks.sums.env.max_turn: unknown key. Did you mean env.max_turns",
        ),
        ("env.tasks.sums.weight=0", "env.tasks.sums.weight: Input should be greater than 0"),
        ("env.tasks.sums.advantage=tree", "env.tasks.sums: a task has no key advantage"),
        ("env.tasks.sums.reward.kind=tests", "env.tasks.sums: env.kind is chat, which does not go with"),
        ("env.tasks.sums.reward.metric=judged", "env.tasks.sums: a mix serves no judge"),
        ("env.tasks.sums.env.kind=mix", "env.tasks.sums.env: Input tag 'mix'"),
        ("env.tasks.sums.data.epochs=2", "env.tasks.sums: data.epochs belongs to the whole run"),
        ("env.tasks.facts.data.world=null", "env.tasks.facts: set data.train"),
        ("env.tasks.facts.warm_start.demonstrations=2", "add `warm_start: {}`"),
        ("env.tasks.A/B={data: {train: x}}", "should match pattern"),
        ("env.max_action_tokens=9", "env.max_action_tokens: not a key when env.kind is mix"),
        ("data.test=x", "set env.tasks.NAME.data.test"),
        ("reward.kind=correctness", "reward.kind"),
        ("retriever.top_k=1", "set env.tasks.NAME.retriever.top_k"),
        ("warm_start={}", "warm_start has no demonstrations"),
        ("boundary={}", "does not go with boundary"),
        ("task=sum", "Its tasks are sums, facts, brief"),
        ("env.tasks.sums.data.train=gone.jsonl", "In env.tasks.sums: .*gone.jsonl"),
        ("env.tasks.brief.env.file=gone.py", "In env.tasks.brief: .*gone.py"),
    ],
)
def test_bad_input_is_refused_by_name(example, override, message):
    with pytest.raises(InputError, match=message.replace("{}", r"\{\}")):
        load_inputs(load_recipe("mix.yaml", [override]), is_local=True)


def test_a_task_is_the_same_recipe_alone_and_in_its_mix(example):
    text = Path("mix.yaml").read_text()
    own = "      expansion: {kind: chains}\n      warm_start: {demonstrations: 2}\n      retriever:"
    Path("mix.yaml").write_text(text.replace("      retriever:", own) + "warm_start: {lr: 0.5}\n")
    mix = load_recipe("mix.yaml")
    for name, member in mix.members.items():
        assert load_recipe("mix.yaml", [f"task={name}"]).model_dump() == member.model_dump()
    facts = mix.members["facts"]
    assert (facts.warm_start.lr, facts.expansion.kind, mix.env.max_context_tokens) == (0.5, "chains", 2048)
    assert mix.members["sums"].warm_start is None
    changed = load_recipe(
        "mix.yaml", ["env.tasks.brief.env.kind=search", "env.tasks.brief.data={world: {}, seeds: null}"]
    )
    services = make_task(changed).services().values()
    assert len({each.name for each in services}) == len({each.tool for each in services}) == 2


def test_without_the_reward_the_first_score_of_any_task_chooses_the_best_checkpoint(example):
    history = [{"step": 1, "brief/turns": 1, "facts/f1": 1}, {"step": 2, "brief/turns": 9, "facts/f1": 0}]
    recipe = load_recipe("mix.yaml", ["eval.reward=false", "env.tasks.facts.reward.metric=f1"])
    assert best_step([1, 2], {"validation": history}, recipe) == 1


def test_plug_ins_travel_with_the_recipe_and_their_secrets_are_not_stored(example):
    recipe = pickle.loads(pickle.dumps(load_inputs(load_recipe("mix.yaml"), is_local=True).recipe))
    assert recipe.members["brief"].env._code == Path("brief.py").read_text()
    assert Path(recipe.members["sums"].data.train[0]).is_absolute()
    secret = load_recipe("mix.yaml", ["env.tasks.brief.env.options.db=postgres://me:hunter22@db/x"])
    assert "hunter22" not in json.dumps(public_values(secret))


def test_a_rehearsal_and_a_check_take_one_task(example):
    problem = Problem("d", "0", "?", ("42",))
    with pytest.raises(InputError, match="Add task=NAME"):
        rehearse("mix.yaml", problem, lambda *_: "four")
    group = rehearse("mix.yaml", problem, lambda *_: "four", ["task=brief"])
    assert {leaf.reward for leaf in group.kept_leaves()} == {0.25}
    check = ("data", "check", "sums.jsonl", "--recipe", "mix.yaml")
    assert "Add task=NAME" in refusal_of(*check)
    assert "Answer with a number." in result_of(*check, "task=sums")["prompt"]


def test_the_example_trains_resumes_and_is_used(example, no_ray):
    facts = ["env.tasks.facts.warm_start.demonstrations=2", "env.tasks.facts.env.max_action_tokens=32"]
    command = [
        "train",
        "mix.yaml",
        "run.dir=run",
        "flow={groups_per_step: 4, max_staleness: 0}",
        "eval.limit=2",
    ]
    command += [*facts, "warm_start.epochs=1", "expansion.branches=1", "env.tasks.facts.env.max_turns=1"]
    assert result_of("plan", *command[1:])["checks"]["facts data"]["ok"]
    result_of(*command, "run.steps=1")
    assert "env.tasks.sums.weight: 2.0 -> 3.0" in refusal_of(*command, "env.tasks.sums.weight=3")
    Path("brief.py").rename("moved.py")
    summary = result_of(*command, "run.steps=2", "env.tasks.brief.env.file=moved.py")

    run = StoredRun("run")
    groups, logged = [run.groups(1), run.groups(2)], run.metrics()
    assert logged[0]["warm_start/demonstrations"] == 2
    assert sorted(group.id for batch in groups for group in batch) == list(range(8))
    sums = Counter((g.problem_id, g.epoch) for batch in groups for g in batch if g.dataset == "sums/sums")
    assert sums == dict.fromkeys([("0", 0), ("1", 0), ("0", 1), ("1", 1)], 1)
    limits = {"sums": 8, "facts": 32, "brief": 16}
    for step, batch in enumerate(groups, 1):
        assert [logged[step][f"task_share/{name}"] for name in limits] == [0.5, 0.25, 0.25]
        for group in batch:
            assert max(len(node.action_ids) for node in group.nodes()) == limits[member_of(group.dataset)]
        (brief,) = (group for group in batch if member_of(group.dataset) == "brief")
        rewards = [leaf.info["reward"] for leaf in brief.kept_leaves()]
        assert logged[step]["task_reward/brief"] == pytest.approx(fmean(rewards)) != 0

    rows, last = lines(Path("run/eval/test-000002.jsonl")), summary["eval"][-1]
    means = {
        name: fmean(row["reward"] for row in rows if member_of(row["dataset"]) == name) for name in limits
    }
    weighted = (2 * means["sums"] + means["facts"] + means["brief"]) / 4
    assert (len(rows), last["reward"], last["brief/turns"]) == (6, pytest.approx(weighted), 1)
    assert logged[2]["test/brief/reward"] == pytest.approx(means["brief"])

    report = result_of("eval", "run", "--out", "eval", "--limit", "2")
    figures = result_of("compare", "run", "eval")["groups"][1]["figures"]
    assert report["reward"] == pytest.approx(weighted) == figures["reward"]["mean"]
    assert figures["brief/turns"]["mean"] == 1
    export = result_of("export", "run", "export")["path"]
    for text in (
        closing_words(summary, run.recipe, "mix.yaml"),
        Path(export, "README.md").read_text(),
        json.dumps(content_of("run/report.html")["tabs"]["Learning"]),
    ):
        assert "brief: reward" in text and "facts: exact match" in text

    assert "Add task=NAME" in refusal_of("ask", "run", "Who?")
    assert "task=NAME" in refusal_of("eval", "run", "--data", "sums.jsonl")
    assert "If you trust it" in refusal_of("ask", export, "Who?", "task=sums")
    assert result_of("ask", export, "Who?", "--recipe", f"{export}/agent.yaml", "task=facts")["steps"]
    alone = result_of("eval", "run", "--data", "sums.jsonl", "task=sums")
    assert alone["reward"] == pytest.approx(means["sums"]) and "f1" in alone


def test_a_task_whose_reward_file_is_gone_is_evaluated_without_its_reward(example, no_ray):
    Path("own.py").write_text("class Own:\n    def score(self, problem, episode):\n        return 1.0\n")
    own = ["env.tasks.sums.reward={kind: plugin, file: own.py}", "env.tasks.facts.env.max_turns=1"]
    result_of(
        "train", "mix.yaml", "run={dir: run, steps: 1}", "flow.groups_per_step=2", "eval.splits=[]", *own
    )
    Path("own.py").unlink()
    report = result_of("eval", "run", "task=sums")
    assert "f1" in report and "reward" not in report
    assert "other.py" in refusal_of("eval", "run", "task=sums", "reward.file=other.py")
