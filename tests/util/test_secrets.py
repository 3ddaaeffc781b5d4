import json
from urllib.parse import quote

import pytest
import yaml

from raypipe.config.loading import load_recipe
from raypipe.launch.agent_settings import settings_to_export
from raypipe.store.directory import RunDirectory, public_values
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError, Outage
from raypipe.util.secrets import mask_keys, redact

KEY = 'k3y/with+"odd" signs'


@pytest.mark.parametrize(
    "name",
    ["RAYPIPE_JUDGE_KEY", "OPENAI_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "KEY_2"],
)
def test_a_keys_value_is_masked_however_it_is_spelled(name, monkeypatch):
    monkeypatch.setenv(name, KEY + "\n")
    said = f"{KEY} {quote(KEY, safe='')} {json.dumps(KEY)}"
    assert str(InputError(said)) == str(Outage(said)) == mask_keys(said) == '*** *** "***"'


def test_the_variables_and_passwords_that_a_recipe_names_are_masked(monkeypatch):
    monkeypatch.setenv("MY_SEARCH", "first-0123")
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:second%400123@db/x")
    settings = ["retriever={kind: web, provider: brave, key_variable: MY_SEARCH}", "warm_start=null"]
    make_task(load_recipe("quickstart", [*settings, "tracking.uri=mysql://me:third-0123@db/x"]))
    assert redact("first-0123, second@0123, third-0123") == "***, ***, ***"


def test_ordinary_words_are_left_in_data_and_settings_in_messages(monkeypatch):
    variables = {"RAYPIPE_JUDGE_KEY": "anything", "A_TOKEN": "false", "SSH_KEY_FILE": "/keys/id_25519"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = "anything false /keys/id_25519"
    assert (mask_keys(text), redact(text)) == (text, "*** false /keys/id_25519")


def test_a_stored_recipe_keeps_its_prompt_and_its_plain_options(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "t0ken-0123456789")
    prompt = "Search https://a.example/?author=NAME&keyword=WORD&key=KEY or ftp://guest@b.example"
    options = {"url": "https://a.example/?author=me&max_tokens=5", "prompt": prompt, "answer_key": "a.json"}
    secrets = {"login": "Bearer t0ken-0123456789", "site": "https://a.example/?author=me&apiKey=abc"}
    secrets["store"] = "s3://id:abc@bucket/my notes"
    reward = {"kind": "plugin", "file": "r.py", "options": options | secrets}
    recipe = load_recipe("quickstart", [f"env.instructions={prompt}", f"reward={json.dumps(reward)}"])
    RunDirectory(str(tmp_path)).write_config(recipe)
    stored = load_recipe(str(tmp_path / "config.yaml"))
    assert (
        stored.env.instructions == yaml.safe_load(settings_to_export(recipe))["env"]["instructions"] == prompt
    )
    masked = {"login": "Bearer ***", "site": "https://a.example/?author=me&apiKey=***"}
    masked["store"] = "s3://***@bucket/my notes"
    assert stored.reward.options == options | masked


def test_an_endpoints_options_hold_no_key_at_any_depth(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "t0ken-0123456789")

    def with_header(name):
        options = {"extra_headers": {name: "Bearer t0ken-0123456789"}}
        endpoint = {"url": "http://unused", "model": "m", "options": options}
        return load_recipe("quickstart", [f"model.endpoint={json.dumps(endpoint)}"])

    stored = public_values(with_header("Login"))["model"]["endpoint"]["options"]
    assert stored == {"extra_headers": {"Login": "Bearer ***"}}
    for name in ("Authorization", "x-api-key"):
        with pytest.raises(InputError, match=f"{name} would be stored"):
            with_header(name)
