import json
import re
import shutil
from collections import Counter
from copy import deepcopy
from pathlib import Path

import pytest

from raypipe.reporting.viewing.charts import series_of
from raypipe.reporting.viewing.trees import sample_groups
from raypipe.store.stored import StoredRun
from raypipe.tree import Node, Tree
from tests.command import refusal_of, result_of
from tests.scripted import PROBLEM
from tests.stored_run import Written


def trees(length=3):
    leaf = Node(0, [5] * length, [0.0] * length, [0] * length, kept=True, info={"well_formed": False})
    return [Tree([Node(observation_ids=[7]), deepcopy(leaf)]) for _ in range(2)]


def content_of(path):
    return json.loads(re.search(r'id="content">(.*?)</script>', Path(path).read_text())[1])


@pytest.fixture
def run(tmp_path, model_folder):
    return Written(tmp_path / "run", model_folder, "quickstart", "flow.groups_per_step=10")


def test_a_long_run_is_sampled_evenly_from_its_first_step_to_its_last(run):
    for _ in range(119):
        run.step(*((PROBLEM, trees()) for _ in range(10)))
    (run.path / "trees/step-000002.parquet").write_text("not read")
    groups = sample_groups(StoredRun(str(run.path)), most=120)
    assert Counter(group.step for group in groups) == dict.fromkeys(range(1, 120, 2), 2)
    assert len({group.id % 10 for group in groups}) == 10
    assert [group.id for group in sample_groups(StoredRun(str(run.path)), steps=[4])] == list(range(30, 40))


def test_fewer_groups_are_taken_where_they_are_large(run):
    run.step(*((PROBLEM, trees(7999)) for _ in range(10)))
    assert len(sample_groups(StoredRun(str(run.path)), most=8)) == 2


def test_the_tokens_of_a_group_with_equal_rewards_are_counted_as_teaching_nothing(run):
    mixed = trees(5)
    mixed[0].nodes[1].info = {"well_formed": True, "answer": PROBLEM.answers[0]}
    run.step((PROBLEM, trees(3)), (PROBLEM, mixed))
    *_, tokens, _ = content_of(result_of("view", run.path)["path"])["tabs"]["Time"]
    assert [row[1] for row in tokens["rows"][1:]] == ["10", "6", "0"]


def test_a_long_curve_is_of_means_over_neighbouring_steps_and_the_runs():
    runs = [{step: {"y": step + offset} for step in range(1, 801)} for offset in (0, 10)]
    series = series_of("name", runs, "y")
    assert (len(series["x"]), series["x"][:2], series["y"][:2]) == (400, [1.5, 3.5], [6.5, 8.5])


def test_a_run_is_viewed_at_any_moment_and_after_its_trees_were_cleared(run):
    def explorer():
        return content_of(result_of("view", run.path)["path"])["tabs"]["Trees"][0]

    assert explorer() is None
    run.step((PROBLEM, trees()))
    run.directory.write_metrics([*run.lines, {"step": 2, "learner/grad_norm": float("inf")}])
    assert len(explorer()["groups"]) == 1
    shutil.rmtree(run.path / "trees")
    assert explorer() is None


def test_bad_input_is_named_and_no_other_file_is_replaced(run, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    assert "raypipe did not write it" in refusal_of("view", run.path, "--out", tmp_path / "notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"
    assert "Cannot write" in refusal_of("view", run.path, "--out", tmp_path)
    assert "not a run directory" in refusal_of("view", tmp_path)
    assert "no step 1" in refusal_of("view", run.path, "--step=1")
    run.step((PROBLEM, trees()))
    (run.path / "trees/step-000001.parquet").write_text("damaged")
    assert "trees/step-000001.parquet" in refusal_of("view", run.path)
