import pytest

from raypipe.config.loading import load_recipe
from raypipe.util.errors import InputError


def test_grpo_and_tree_grpo_differ_only_in_expansion_and_advantage():
    trees, chains = (load_recipe(name).model_dump() for name in ("quickstart", "quickstart-grpo"))
    assert {key for key in trees if trees[key] != chains[key]} == {"run", "expansion", "advantage"}


def test_overrides_come_after_the_file_and_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: quickstart\nrun: {steps: 3, seed: 4}\nlearner: {lr: 1e-3}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nrun: {steps: 5, dir: 007}")
    overrides = [
        "run.seed=6",
        "warm_start=null",
        "data.test=[a, b]",
        "expansion.trees=3",
        "env.instructions=Go: now #1",
    ]
    recipe = load_recipe(str(tmp_path / "mine.yaml"), overrides)
    assert (recipe.run.steps, recipe.run.seed, recipe.run.dir, recipe.learner.lr) == (5, 6, "007", 0.001)
    assert (recipe.warm_start, recipe.data.test, recipe.expansion.trees) == (None, ["a", "b"], 3)
    assert (recipe.env.instructions, recipe.env.think) == ("Go: now #1", False)


def test_a_list_of_bases_is_merged_from_left_to_right(tmp_path):
    (tmp_path / "_part.yaml").write_text("run: {steps: 3}\nflow: {max_staleness: 4}")
    (tmp_path / "quickstart.yaml").write_text("extends: [quickstart, _part]\nflow: {max_staleness: 5}")
    recipe = load_recipe(str(tmp_path / "quickstart.yaml"))
    assert (recipe.run.steps, recipe.flow.max_staleness, recipe.env.think) == (3, 5, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(tmp_path, encoding):
    (tmp_path / "r.yaml").write_bytes("extends: quickstart\r\nrun:\r\n  name: café\r\n".encode(encoding))
    assert load_recipe(str(tmp_path / "r.yaml")).run.name == "café"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.stpes=2", "run.stpes: unknown key. Did you mean run.steps?"),
        ("learnr.lr=1", "Did you mean learner?"),
        ("steps=2", "Did you mean run.steps?"),
        ("expansion.branchs=2", "Did you mean expansion.branches?"),
        ("expansion.chains=2", "not a key when expansion.kind is random"),
        ("run.steps=0", "run.steps: .*greater than 0"),
        ("learner.lr=nan", "learner.lr: .*finite"),
        ("run.steps", "key=value"),
        ("expansion.keep=9", "only 1 . rounds . branches = 3"),
        ("data.world=null", "set data.train and data.corpus"),
        ("learner.offload=all", "needs learner.zero=3"),
        ("generator={workers: 3, max_workers: 2}", "max_workers must be at least workers"),
        ("generator.top_p=0.8", "top_p and top_k are refused"),  # Truncated sampling skews the ratio.
        ("expansion.kind=thompson", "env.kind is search, which does not go with expansion.kind=thompson"),
        ("sandbox.kind=fusion", "sandbox.url go together"),
        ("generator.top_k=50", "top_p and top_k are refused"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: r.yaml", "extends itself"),
        ("extends: nowhere", "No recipe nowhere.*quickstart"),
        ("run: {steps: 1}\nrun: {seed: 1}", "line 2.*run is set twice"),
        ("run:\n\tsteps: 1", "line 2"),
        ("", "must hold sections"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "r.yaml"))


def test_another_kind_keeps_the_keys_that_it_shares_but_not_an_address():
    remote = ["retriever.top_k=7", "retriever={kind: remote, url: 'http://mine', key_variable: MINE}"]
    web = load_recipe("quickstart", [*remote, "retriever={kind: web, provider: serper}"]).retriever
    assert (web.top_k, web.url, web.key_variable) == (7, None, None)


@pytest.mark.parametrize(
    ("first", "change", "key"),
    [
        ("reward={kind: plugin, file: a.py}", "reward.file=b.py", "reward.options.weight"),
        ("retriever={kind: web, provider: serper}", "retriever.provider=brave", "retriever.key_variable"),
    ],
)
def test_an_override_that_a_later_one_drops_is_named(capsys, first, change, key):
    load_recipe("quickstart", [first, change, f"{key}=MINE"])
    assert key not in capsys.readouterr().err
    load_recipe("quickstart", [first, f"{key}=MINE", change])
    assert f"the override of '{key}' has no effect" in capsys.readouterr().err
