import shlex

from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe
from raypipe.evaluation.predictions import Prediction
from raypipe.reporting.viewing.pages import run_page
from raypipe.store.directory import RunDirectory
from raypipe.store.stored import StoredRun
from tests.reporting.viewing.test_summary import answered, store


def closing(*arguments, **more):
    return closing_words(store(*arguments, **more), load_recipe("quickstart"), "quickstart")


def test_with_failed_questions_both_ends_are_on_the_rest(tmp_path):
    ends = answered(range(70)), answered(range(80), failed=range(150, 200))
    words = closing(tmp_path, *ends)
    assert "On 150 held-out test questions" in words and "0.467 -> 0.533  improved: +0.067" in words
    assert "Warning: At step 2, 50 of 200 questions failed. Both ends leave" in words
    assert "on different questions" in closing(tmp_path, *ends, is_old=True)


def test_a_dataset_that_fell_is_not_hidden_by_the_pooled_rise(tmp_path):
    before = answered(range(20), range(100), "easy") + answered(range(30), range(50), "hard")
    after = answered(range(80), range(100), "easy") + answered(range(10), range(50), "hard")
    pooled, _, hard = closing(tmp_path, before, after).partition("On the 50 of hard:")
    assert "0.333 -> 0.600  improved" in pooled and "0.600 -> 0.200  got worse" in hard


def test_a_dataset_whose_questions_all_failed_is_named(tmp_path):
    easy, hard = answered(range(20), range(100), "easy"), (range(30), range(50), "hard")
    words = closing(tmp_path, easy + answered(*hard), easy + answered(*hard, failed=range(50)))
    assert "That leaves no question of hard." in words


def test_validation_is_reported_if_test_was_evaluated_only_once(tmp_path):
    summary = store(tmp_path, answered(range(20)), answered(range(80)))
    summary |= {"eval": summary["eval"][:1], "validation": summary["eval"]}
    RunDirectory(str(tmp_path)).write_summary(summary)
    words = closing_words(summary, load_recipe("quickstart"), "quickstart")
    assert "On 200 held-out validation questions" in words and "0.100 -> 0.400" in words
    headlines, *_ = run_page(StoredRun(str(tmp_path)))["tabs"]["Learning"]
    assert headlines["figures"][0][:2] == ("validation F1", "0.100 → 0.400")


def test_a_suggested_run_keeps_the_overrides_and_gets_a_folder_of_its_own(tmp_path):
    summary = store(tmp_path / "run", answered(range(20)), answered(range(80)))
    (source := tmp_path / "my recipe.yaml").write_text("extends: quickstart\nrun: {dir: runs/mine}")
    overrides = ["model.name=other", "eval.splits=[validation, test]", "tracking.uri=https://me:pw@host"]
    overrides.append("expansion.trees=3")
    words = closing_words(summary, load_recipe(str(source), overrides), str(source), overrides)
    assert "me:pw" not in words
    [command] = [line.partition("chains?")[2] for line in words.splitlines() if "chains?" in line]
    _, _, suggested_source, *suggested = shlex.split(command)
    assert "expansion.trees=3" not in suggested
    control = load_recipe(suggested_source, [each for each in suggested if "***" not in each])
    assert (control.expansion.kind, control.run.dir) == ("chains", None)
    assert (control.model.name, list(control.eval.splits)) == ("other", ["validation", "test"])


def test_the_report_warns_of_a_task_that_fell_and_of_what_an_endpoint_refused(tmp_path):
    member = "{env: {kind: chat}, data: {train: unread.jsonl}}"
    (mix := tmp_path / "mix.yaml").write_text(
        f"model: {{name: m}}\nenv: {{kind: mix, tasks: {{up: {member}, down: {member}}}}}"
    )
    ends = [
        [
            Prediction(f"{task}/d", "", f"{task} {n}", ["a"], "a", em=float(n < right), mix_weight=1)
            for task, right in rights.items()
            for n in range(50)
        ]
        for rights in ({"up": 10, "down": 30}, {"up": 50, "down": 10})
    ]
    store(tmp_path / "run", *ends, source=str(mix), endpoint_warnings=["It refuses a temperature."])
    fell, refused = run_page(StoredRun(str(tmp_path / "run")))["warnings"]
    assert (
        fell.startswith("On down, exact match got worse: -0.400") and refused == "It refuses a temperature."
    )
