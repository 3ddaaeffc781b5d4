import json
import math
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from jobs.cli import app
from raypipe.config.loading import load_recipe
from raypipe.evaluation.predictions import Prediction
from raypipe.store.directory import RunDirectory


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def store(recipe, seed, right, questions=range(400), inputs=None, matching="unicode", step=8):
        """A run that ends by answering the questions in `right`."""
        directory = RunDirectory(str(tmp_path / f"{recipe}-{seed}-{step}"))
        directory.write_config(load_recipe(recipe, [f"run.seed={seed}", f"matching={matching}"]))
        rows = [Prediction("d", "", f"q{n}", ["a"], "a" if n in right else "b") for n in questions]
        directory.write_predictions("test", step, rows)
        history = [{"step": 0, "accuracy": 0}, {"step": step, "accuracy": len(right) / 400}]
        about = {"format": 1, "status": "finished", "eval": history}
        directory.write_summary(about | {"inputs": {"index": "i", "test": "t"} | (inputs or {})})
        directory.write_metrics(
            [{"step": 0}, {"step": step, "spent/tool_calls": 100 + seed, "time/elapsed_s": 9}]
        )
        return directory.folder.location

    return store


def run(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)])


def compare(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def test_seeds_are_grouped_and_differences_are_paired_by_question(stored, tmp_path):
    runs = [stored("bapo-world-grpo", seed, range(200)) for seed in range(3)]
    runs += [stored("bapo-world", seed, range(240), reversed(range(400))) for seed in range(3)]
    result = compare(*runs, "--plot", tmp_path / "curves.png")
    control, treated = result["groups"]
    assert (control["method"], treated["method"], result["warnings"]) == ("GRPO", "BAPO", [])
    assert [each["seed"] for each in treated["runs"]] == [0, 1, 2]
    gain, margin = treated["difference"]["em"], 1.96 * math.sqrt(0.1 * 0.9 / 400)
    assert [gain["low"], gain["mean"], gain["high"]] == pytest.approx(
        [0.1 - margin, 0.1, 0.1 + margin], abs=4e-3
    )
    assert {key.partition(".")[0] for key in treated["settings"]} == {"boundary"}
    assert (treated["curve"][1]["tool_calls"], treated["curve"][1]["figures"]["accuracy"]["mean"]) == (
        101,
        0.6,
    )
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "+0.100 (" in run(*runs).stdout


def test_cost_is_in_distinct_tokens_unless_a_run_began_before_they_were_counted(stored):
    runs = [stored(recipe, 0, range(200)) for recipe in ("quickstart-grpo", "quickstart")]
    old, new = {"spent/generated_tokens": 900, "spent/tool_calls": 90}, {"spent/distinct_tokens": 333}
    for each in runs:
        RunDirectory(each).write_metrics([{"step": step} | old | new for step in (0, 8)])
    assert compare(*runs)["axes"] == ["step", "distinct_tokens", "calls_made", "seconds"]
    assert "333" in run(*runs).stdout.split()
    RunDirectory(runs[0]).write_metrics([{"step": 0} | old, {"step": 8} | old | new])
    assert compare(*runs)["axes"] == ["step", "generated_tokens", "tool_calls", "seconds"]
    assert "333" not in run(*runs).stdout.split()


def test_seeds_that_ended_on_different_steps_are_grouped_with_a_warning(stored):
    result = compare(stored("quickstart", 0, range(100), step=6), stored("quickstart", 1, range(200)))
    (group,) = result["groups"]
    assert ([each["step"] for each in group["runs"]], group["step"]) == ([6, 8], 8)
    assert "ended on different steps, from 6 to 8" in result["warnings"][0]
    end = group["curve"][-1]
    assert (len(group["curve"]), end["step"], end["figures"]["accuracy"]["mean"]) == (2, 7, 0.375)


def test_two_steps_of_one_seed_are_set_against_each_other_and_so_is_step_0(stored):
    for runs in ([(0, 6), (0, 8), (1, 8)], [(0, 0), (0, 6), (1, 8)]):
        result = compare(*(stored("quickstart", seed, [], step=step) for seed, step in runs))
        assert [len(group["runs"]) for group in result["groups"]] == [1, 2]


def test_the_text_begins_with_the_verdict_and_more_tokens_are_not_called_better(stored):
    runs = [stored("quickstart-grpo", 0, range(200)), stored("quickstart", 0, range(240))]
    assert run(*runs).stdout.startswith(
        "quickstart is better than quickstart-grpo: exact match 0.600 against"
    )
    for each, tokens in zip(runs, (10, 20), strict=True):
        rows = [Prediction("d", "", f"q{n}", ["a"], "a", generated_tokens=tokens) for n in range(4)]
        RunDirectory(each).write_predictions("test", 8, rows)
    assert run(*runs, "--metric=generated_tokens").stdout.startswith("quickstart is higher than")


def test_a_failed_reward_counts_in_no_run_and_the_verdict_says_what_it_rests_on(stored):
    runs = [stored(recipe, 0, []) for recipe in ("quickstart-grpo", "quickstart", "lora")]
    rows = [Prediction("d", "", f"q{n}", ["a"], "a", reward=float(n < 50)) for n in range(100)]
    unrewarded = [replace(each, reward=None, reward_error="it raised") for each in rows]
    for each, own in zip(runs, (rows, rows[:60] + unrewarded[60:], rows[10:]), strict=True):
        RunDirectory(each).write_predictions("test", 8, own)
    result = compare(*runs)
    assert [group["figures"]["reward"]["mean"] for group in result["groups"]] == [0.8] * 3
    assert any("mean reward leaves out 40 of" in each for each in result["warnings"])
    on_reward, on_answers = (run(*runs, f"--metric={name}").stdout for name in ("reward", "em"))
    lacks = f"{runs[2]} has no result for 10."
    assert on_reward.startswith("No clear difference")
    assert f"on 50 of 100 questions: {runs[1]} has no reward for 40, and {lacks}" in on_reward
    assert f"on 90 of 100 questions: {lacks}" in on_answers


def test_one_lucky_seed_does_not_make_a_clear_gain(stored):
    runs = [stored("quickstart-grpo", seed, range(200)) for seed in range(3)]
    runs += [stored("quickstart", seed, range(right)) for seed, right in enumerate([190, 190, 400])]
    gain = compare(*runs)["groups"][1]["difference"]["em"]
    assert gain["low"] < 0 < gain["mean"] == pytest.approx(0.15)


@pytest.mark.parametrize("differing", ["index", "test", "judge"])
def test_other_inputs_get_a_warning_and_a_group_of_their_own(stored, differing):
    result = compare(stored("quickstart", 0, []), stored("quickstart", 1, [], range(300), {differing: "x"}))
    assert (len(result["groups"]), result["questions"]) == (2, 300)
    assert f"differ in their {differing}" in result["warnings"][0]
    assert "100 questions" in result["warnings"][1]


def test_runs_that_were_scored_by_different_rules_get_a_warning(stored):
    result = compare(stored("quickstart", 0, []), stored("quickstart", 1, [], matching="published"))
    assert len(result["groups"]) == 2
    assert "different rules" in result["warnings"][0] and "by matching=published" in result["warnings"][0]


def test_what_cannot_be_compared_is_explained(stored, tmp_path):
    first, other = stored("quickstart", 0, []), stored("quickstart", 1, [], range(500, 600))
    for arguments, message in [
        ([first, f"{first}/"], "at least two different runs"),
        ([first, tmp_path], "is not a run directory"),
        ([first, other], "questions in common"),
        ([first, other, "--split=validation"], "no evaluation on the validation split"),
    ]:
        result = run(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True)
