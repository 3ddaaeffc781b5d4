import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(DOCS / "make_keys.py"))


@pytest.fixture(scope="module")
def keys(script):
    return script["all_keys"]()


def read(page):
    return (DOCS / page).read_text(encoding="utf-8")


def test_the_page_is_what_the_script_gives_now(script):
    assert read("keys.md") == script["page"](), "Run python docs/make_keys.py"


def test_every_key_has_a_meaning(keys):
    assert [key.name for key in keys if not key.meaning] == []


@pytest.mark.parametrize(
    "text",
    [
        "| `run.steps` | integer > 0 | `100` | batches to train |",
        "| `model.name` | text | required |",
        "| `model.lora.rank` | integer, 1 to 256 | `16` |",
        "| `learner.lr` | number > 0 | `1e-6` |",
        "| `loss.clip_low` | ppo | number ≥ 0 and < 1 | `0.2` |",
        "| `generator.gpu_memory` | number > 0 and ≤ 1, or null | `0.85` | how much of its GPUs",
        "| `advantage` | `tree+group`, `tree`, `group`, or a section with the keys below | `tree+group` |",
        "| `random` (the default) |",
        "| `chains` | independent episodes",
        "| `env.max_action_tokens` | search, code, stateful, plugin, chat, agent | integer > 0 | `500` |",
        "| `env.think` | search | true or false | `true` |",
        "| `env.think` | code | true or false | `false` |",
        "| `retriever.top_k` | bm25, dense | integer, 1 to 1000 | `3` |",
        "| `retriever.top_k` | web | integer, 1 to 10 | `10` |",
        '| `retriever.query_prefix` | dense | text | `"query: "` |',
        "[methods](methods.md#bapo)",
    ],
)
def test_the_page_states(text):
    assert text in read("keys.md")


def test_the_migration_guide_names_only_keys_and_choices_that_exist(keys):
    # The first column of each table is the other project's.
    ours = re.sub(r"(?m)^\|[^|]*", "", read("migrating.md"))
    quoted = re.findall(r"`(\w+(?:\.\w+)+|\w+(?==))(?:=([^`]+))?`", ours)
    in_commands = re.findall(r" (\w+(?:\.\w+)+)=(\S+)", ours)
    assert len(quoted) > 80 and in_commands
    for name, value in quoted + in_commands:
        values = [key.values for key in keys if key.name == name]
        assert values, f"{name} is not a key"
        choices = re.findall(r"`(.+?)`", " ".join(each for each in values if each.startswith("`")))
        assert not (value and choices) or value in choices, f"{name} cannot be {value}"
