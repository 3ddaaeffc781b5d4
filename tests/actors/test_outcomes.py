"""Forks by outcome and the choice of problems in a whole job, and what it counts as spent."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import pytest

from actors.driver.run import run_recipe
from raypipe.agent import Agent, AgentLog
from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe, make_recipe
from raypipe.data.mixing import into_mix
from raypipe.plugins import rehearse
from raypipe.store.stored import StoredRun
from raypipe.tasks.families import make_task
from raypipe.tree import Node, tokens_of
from tests.audit import audit, lines
from tests.scripted import PROBLEM, ScriptedEngine
from tests.tasks.mix.test_mix import example  # noqa: F401

# It has no fork(), so branches are replayed. Both plug-ins write down each call that they get.
PLUGINS = """
from raypipe.plugins import Outage, Reply

def note(log, word):
    with open(log, "a") as file:
        print(word, file=file)

class Walk:
    def __init__(self, log):
        self.log = log

    def reset(self, problem, seed):
        self.turn, self.is_broken = 0, problem.question == "broken"
        return problem.question

    def step(self, action):
        if self.is_broken and self.turn == 1:
            raise Outage("it is broken")
        self.turn += 1
        note(self.log, "probe" if action == "Hello." else "step")
        return Reply("On.", done=self.turn == 4)

class Pay:
    def __init__(self, log):
        self.log = log

    def score(self, problem, episode):
        note(self.log, "score")
        is_lucky = sum(map(ord, episode.actions[-1])) % 4 == 0
        return float({"easy": True, "open": is_lucky, "hard": False}[problem.question[:4]])
"""


def recipe_in(folder, model_folder, questions, *overrides):
    (folder / "plugins.py").write_text(PLUGINS)
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps({'question': each})}\n" for each in questions))
    plugin = {"file": str(folder / "plugins.py"), "options": {"log": str(folder / "calls")}}
    values = {
        "run": {"dir": str(folder / "run"), "steps": 4},
        "model": {"name": model_folder, "precision": "fp32", "device": "cpu"},
        "data": {"train": str(folder / "rows.jsonl"), "validation_share": 0},
        "env": plugin
        | {"kind": "stateful", "name": "Walk", "max_action_tokens": 2, "max_context_tokens": 512},
        "reward": plugin | {"kind": "plugin", "name": "Pay"},
        "expansion": {"kind": "outcome", "budget": 4},
        "advantage": "group",
        "flow": {"groups_per_step": 3, "max_staleness": 0},
        "eval": {"splits": []},
    }
    return make_recipe(values, overrides, "The recipe")


def calls_in(folder):
    return Counter((folder / "calls").read_text().split())


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder, in_process):
    folder = tmp_path_factory.mktemp("outcomes")
    questions = [f"{kind} {n}" for kind in ("easy", "open", "hard") for n in range(2)]
    for steps in (3, 6):  # The second launch resumes the first.
        settings = "selection={kind: beliefs, pilot: 0, decay: 1}", f"run.steps={steps}"
        summary = run_recipe(recipe := recipe_in(folder, model_folder, questions, *settings), in_process)
    stored = StoredRun(str(folder / "run"))
    groups = [group for step in range(1, 7) for group in stored.groups(step)]
    return SimpleNamespace(
        folder=folder, recipe=recipe, summary=summary, groups=groups, last=stored.metrics()[6]
    )


def test_each_path_is_scored_once_and_every_step_of_the_environment_is_counted(run):
    calls, paths = calls_in(run.folder), [path for group in run.groups for path in group.kept_paths()]
    assert calls["score"] == len(paths) > 2 * len(run.groups)
    assert run.last["spent/calls_made"] == calls["step"] > run.last["spent/env_steps"]


def test_distinct_tokens_are_those_of_each_groups_trie(run):
    def prefixes(group):
        for path in group.kept_paths():
            for turn, node in enumerate(path[1:], 1):
                yield from ((*tokens_of(path[:turn]), *node.action_ids[:n]) for n in (1, 2))

    assert run.last["spent/distinct_tokens"] == sum(len(set(prefixes(group))) for group in run.groups)


def test_skipped_problems_are_accounted_for_and_the_beliefs_outlive_a_resume(run):
    rows, counts = lines(run.folder / "run/dropped.jsonl"), audit(run.folder / "run")
    assert (counts["trained"], run.summary["dropped"]) == (18, {})
    assert run.summary["skipped"] == {"it seemed too easy or too hard": len(rows)} and rows
    assert f"too hard: {len(rows)}" in closing_words(run.summary, run.recipe, "recipe.yaml")
    state = json.loads((run.folder / "run/checkpoints/step-000006/state.json").read_text())
    believed = {id_: won + lost for _, id_, won, lost in state["flow"]["selection"]["counts"]}
    assert believed == Counter(group.problem_id for group in run.groups for _ in group.kept_leaves())


def test_pilots_and_failed_attempts_are_counted_though_they_are_thrown_away(tmp_path, model_folder):
    settings = "selection={kind: beliefs, floor: 1}", "expansion={kind: chains, chains: 3}", "data.epochs=1"
    recipe = recipe_in(tmp_path, model_folder, ["hard 0", "broken", "hard 1"], *settings, "flow.attempts=1")
    assert list(run_recipe(recipe, in_process=True)["dropped"]) == ["it is broken"]
    last = lines(tmp_path / "run/metrics.jsonl")[-1]
    # Two problems had two chains and then three, of four turns. The broken one's pilot took a step or two.
    assert (last["rollout/paths"], last["spent/env_steps"]) == (6, 40)
    assert last["spent/calls_made"] == calls_in(tmp_path)["step"] > 40


@pytest.mark.parametrize(
    ("recipe", "say"),
    [
        (
            "quickstart",
            lambda text, rng: rng.choice(
                ["<search>Ann</search>", "<answer>Rome</answer>"] * 4 + ["<answer>Paris</answer>"]
            ),
        ),
        ("shop", lambda text, rng: rng.choice(["Paris", "Rome", "Rome", "Rome"])),
    ],
)
def test_a_rehearsal_forks_until_a_path_succeeds(model_folder, recipe, say):
    settings = [
        f"model.name={model_folder}",
        "expansion={kind: outcome, budget: 99}",
        "env.max_context_tokens=4096",
    ]
    rewards = [leaf.reward for leaf in rehearse(recipe, PROBLEM, say, settings).kept_leaves()]
    assert min(rewards) < max(rewards) == 1 and rewards.count(1) <= 2


def test_equal_calls_count_once_only_where_a_cache_answers_them():
    def chat(*names):
        return Node(info={"calls": [{"name": name, "arguments": {"x": 1}} for name in names]})

    searches = [Node(info={"query": query}) for query in "aab"]
    assert make_task(load_recipe("quickstart")).calls_made(searches) == 2
    task = make_task(
        load_recipe("shop", ["env.tools=[{kind: python, pure: python}, {kind: plugin, file: f}]"])
    )
    assert task.calls_made([chat("python", "buy"), chat("python", "buy", "buy")]) == 4


@pytest.mark.usefixtures("example")
def test_in_a_mix_the_cost_of_a_group_that_failed_is_known(tokenizer):
    task, log, (problem,) = make_task(load_recipe("mix.yaml")), AgentLog(), into_mix("facts", [PROBLEM])

    async def search(query):
        return []

    async def grow():
        env = task.make_env(tokenizer, {"env.tasks.facts.retriever": search})
        async with Agent(ScriptedEngine(tokenizer, ["<search>a</search>"]), env, 1.0, log).on(
            problem, 0
        ) as agent:
            await task.make_pilot(1).grow(agent, problem, 0)

    with pytest.raises(Exception, match="IndexError"):
        asyncio.run(grow())
    assert (task.calls_made(log.nodes), task.cost(log.nodes)["tool_calls"]) == (1, 1)
