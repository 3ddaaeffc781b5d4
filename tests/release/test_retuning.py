"""A run resumes on the recipe that began it, whatever has become of the shipped files."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from jobs.cli import app
from raypipe.config import loading
from raypipe.config.kept import KEPT_FILE, first_release
from raypipe.config.loading import load_recipe, make_recipe, read_recipe
from raypipe.store.directory import RunDirectory
from raypipe.store.stored import StoredRun
from tests.command import result_of
from tests.release import pin

FIRST = json.loads(Path(__file__).with_name("ad4e4df").joinpath("recipes.json").read_text())
KEEPS = "This run keeps the shipped recipe that it began with."


@pytest.fixture
def retune(tmp_path, monkeypatch):
    """Return a function that changes sections of `quickstart`, in a copy of the shipped recipes."""
    shipped = shutil.copytree(loading._SHIPPED, tmp_path / "shipped")
    monkeypatch.setattr(loading, "_SHIPPED", shipped)
    return lambda **sections: (shipped / "quickstart.yaml").write_text(
        with_sections((shipped / "quickstart.yaml").read_text(), sections)
    )


@pytest.fixture
def run(tmp_path):
    """A directory with the records of a run that today's `quickstart` began."""
    directory, recipe = RunDirectory(str(tmp_path / "run")), load_recipe("quickstart")
    directory.write_config(recipe)
    directory.write_shipped(recipe.shipped_texts)
    directory.write_summary({"job": "train"})
    return tmp_path / "run"


def with_sections(text, sections):
    return yaml.safe_dump(loading.merge(yaml.safe_load(text), sections))


def test_a_recipe_that_changed_since_the_first_release_has_a_copy_of_its_old_text():
    copies = first_release()
    assert copies.items() <= FIRST.items()
    for name in (file.removesuffix(".yaml") for file in FIRST if not Path(file).name.startswith("_")):
        then, now = (make_recipe(read_recipe(name, texts), (), name) for texts in (FIRST, copies))
        assert now.model_dump() == then.model_dump(), f"Add {name} to raypipe/config/first_release/."


@pytest.mark.slow
def test_a_first_release_run_resumes_after_retuning_and_keeps_its_copy(stored, retune):
    retune(generator={"temperature": 0.7}, data={"world": {"hops": 3}}, learner={"updates_per_step": 4})
    command = [*pin.train_command("lora"), "run.steps=3"]
    refused = CliRunner().invoke(app, [*command, "generator.temperature=0.7"])
    assert refused.exit_code == 2
    assert "generator.temperature: 1.3 -> 0.7" in refused.stderr
    assert result_of(*command)["steps"] == 3
    assert StoredRun("runs/lora").recipe.generator.temperature == 1.3
    assert json.loads(Path("runs/lora", KEPT_FILE).read_text()) == {
        "quickstart.yaml": FIRST["quickstart.yaml"]
    }


def test_a_users_recipe_keeps_what_it_extended_and_says_so_once(run, retune, tmp_path, capsys):
    mine = tmp_path / "mine.yaml"
    mine.write_text(f"extends: quickstart\nrun: {{dir: {run}}}\n")
    began = load_recipe(str(mine))
    assert not capsys.readouterr().err
    retune(learner={"lr": 0.5}, expansion={"kind": "chains"})
    assert load_recipe(str(mine)) == began
    assert capsys.readouterr().err.count(KEEPS) == 1
    assert load_recipe(str(mine), ["learner.lr=0.25"]).learner.lr == 0.25
    assert load_recipe(str(mine), [f"run.dir={tmp_path}/new"]).learner.lr == 0.5


def test_a_run_of_today_that_lost_its_copy_is_not_taken_for_the_first_releases(run, retune):
    retune(learner={"lr": 0.5})
    RunDirectory(str(run)).write_config(load_recipe("quickstart"))
    (run / KEPT_FILE).unlink()
    assert load_recipe("quickstart", [f"run.dir={run}"]).learner.lr == 0.5


@pytest.mark.parametrize(
    "sections",
    [
        {"reward": {"kind": "plugin", "file": "theirs.py"}},
        {"loss": {"kind": "plugin", "file": "theirs.py"}},
        {"retriever": {"kind": "remote", "url": "https://a.example", "key_variable": "HF_TOKEN"}},
        {"retriever": {"kind": "web", "provider": "serper"}},
        {"tracking": {"uri": "https://a.example"}},
        {"sandbox": {"kind": "unsafe"}},
        {"sandbox": {"memory_mb": 99999}},
        {"model": {"name": "their/model"}},
        {"data": {"corpus": "notes"}},
        {"extends": "mine.yaml"},
        {"learner": {"lr": -1}},
    ],
)
def test_a_strangers_copy_brings_nothing_in(run, tmp_path, capsys, sections):
    (tmp_path / "mine.yaml").write_text("run: {seed: 5}\n")
    sections = {"extends": str(tmp_path / "mine.yaml")} if "extends" in sections else sections
    texts = json.loads((run / KEPT_FILE).read_text())
    texts["quickstart.yaml"] = with_sections(texts["quickstart.yaml"], sections)
    (run / KEPT_FILE).write_text(json.dumps(texts))
    loaded = load_recipe("quickstart", [f"run.dir={run}"])
    assert loaded == make_recipe(read_recipe("quickstart"), [f"run.dir={run}"], "")
    assert "today's recipes are read" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", '{"quickstart.yaml": "run', "[1]", '{"quickstart.yaml": "a: ["}'])
def test_a_damaged_copy_is_warned_of(run, retune, capsys, content):
    retune(learner={"lr": 0.5})
    (run / KEPT_FILE).write_text(content)
    assert load_recipe("quickstart", [f"run.dir={run}"]).learner.lr == 0.5
    assert f"Warning: {KEPT_FILE} of {run} cannot be used" in capsys.readouterr().err
