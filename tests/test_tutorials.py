"""The tutorials' own files and commands, in this process and with a tiny model."""

import json
import re
import runpy
import shlex
import signal
from contextlib import AsyncExitStack, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from fastapi.testclient import TestClient
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from jobs.cli import app
from raypipe.commands.using.answering import Answerer
from raypipe.config.data import WorldConfig
from raypipe.config.loading import load_recipe
from raypipe.data.world import generate_world
from tests.audit import audit, lines
from tests.command import result_of

ROOT = Path(__file__).parents[1]
DOCUMENTS, GPU = "your-documents.md", "first-gpu.md"


def blocks_of(page, kind):
    tokens = MarkdownIt().parse((ROOT / "docs" / page).read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == kind]


def commands_of(page, program):
    """Return the arguments of each call of `program` in the page's indented blocks."""
    calls = map(shlex.split, "".join(blocks_of(page, "code_block")).replace("\\\n", "").splitlines())
    return [call[1:] for call in calls if call[:1] == [program]]


def save_recipe(name, text, model_folder, **changes):
    """Save a page's recipe as `name`, with a tiny model and less work."""
    Path("page.yaml").write_text(text)
    small = {
        "extends": "./page.yaml",
        "run": {"steps": 2},
        "model": {"name": model_folder, "device": "cpu", "precision": "fp32"},
        "flow": {"groups_per_step": 2},
        "eval": {"limit": 4},
    }
    Path(name).write_text(yaml.safe_dump(small | changes))


def follow(commands):
    """Run the commands in order, and return each one's result under its first two words."""
    results = {}
    for command in commands:
        results.setdefault(" ".join(command[:2]), []).append(result_of(*command))
    return results


def served_reply(command, curl, monkeypatch):
    """Run `serve agent` with its replica in this process, and return its reply to curl's request."""
    replies = []

    @contextmanager
    def hosted_agent(chosen):
        async def answer(*arguments):
            async with AsyncExitStack() as stack:
                return await (await Answerer.start(chosen, stack)).answer(*arguments)

        yield answer

    def serve_once(api, listener):
        url, _, header, _, body = curl
        with listener, TestClient(api) as client:
            replies.append(client.post(urlsplit(url).path, content=body, headers=[header.split(": ")]))

    monkeypatch.setattr("actors.runtime.cluster.connect", nullcontext)
    monkeypatch.setattr("actors.serve.agent.hosted_agent", hosted_agent)
    monkeypatch.setattr("raypipe.util.http_server.serve_forever", serve_once)
    handler = signal.getsignal(signal.SIGTERM)
    outcome = CliRunner().invoke(app, [*command, "--port=0"])
    signal.signal(signal.SIGTERM, handler)
    assert outcome.exit_code == 0 and "Serving" in outcome.stderr, outcome.stderr
    return replies[0].raise_for_status().json()["choices"][0]["message"]


def save_as_hotpotqa(folder):
    """Write the sample world's questions in the hub's layout of HotpotQA."""
    folder.mkdir(parents=True)
    splits = generate_world(WorldConfig(people=20, towns=4)).splits
    for name, problems in {"train": splits["train"], "validation": splits["test"]}.items():
        rows = []
        for each in problems:
            titles, texts = [fact.title for fact in each.evidence], [[fact.text] for fact in each.evidence]
            rows.append(
                {
                    "id": each.id,
                    "question": each.question,
                    "answer": each.answers[0],
                    "supporting_facts": {"title": titles, "sent_id": [0] * len(titles)},
                    "context": {"title": titles, "sentences": texts},
                }
            )
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}-00000-of-00001.parquet")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [DOCUMENTS, GPU])
def test_the_make_targets_exist_and_the_recipe_is_valid(page):
    targets = {arguments[0] for arguments in commands_of(page, "make")}
    assert targets and targets <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))
    Path("page.yaml").write_text(blocks_of(page, "fence")[-1])
    assert ["view", load_recipe("page.yaml", []).run.dir] in commands_of(page, "raypipe")


@pytest.mark.slow
def test_a_folder_of_documents_becomes_a_served_agent(model_folder, no_ray, monkeypatch):
    script, recipe = blocks_of(DOCUMENTS, "fence")
    [[name]], [curl] = commands_of(DOCUMENTS, "python"), commands_of(DOCUMENTS, "curl")
    Path(name).write_text(script)
    runpy.run_path(name)
    # The tiny tokenizer needs more tokens for the same text.
    longer = {"max_observation_tokens": 256, "max_context_tokens": 1024}
    save_recipe("documents.yaml", recipe, model_folder, env=longer)
    *commands, serve = commands_of(DOCUMENTS, "raypipe")
    results = follow(commands)

    passages, questions, training = results["data check"]
    assert (passages["rows"], questions["rows"]) == (150, 450)
    assert training["overlap"]["count"] == training["too_long"]["count"] == 0
    assert list(results["index recall"][0]["recall_at_k"].values()) == [1, 1]
    assert results["plan documents.yaml"][0]["warnings"] == []
    assert lines(Path("runs/documents/metrics.jsonl"))[0]["warm_start/demonstrations"] == 8
    assert audit("runs/documents")["trained"] == 4
    assert Path(results["view runs/documents"][0]["path"]).samefile("runs/documents/report.html")

    question = json.loads(curl[-1])["messages"][0]["content"]
    assert question in Path("questions.csv").read_text()
    first_turn = results["ask runs/documents"][0]["steps"][0]["wrote"]
    assert first_turn and first_turn in served_reply(serve, curl, monkeypatch)["reasoning_content"]


@pytest.mark.slow
def test_the_gpu_run_trains_resumes_and_is_compared_on_a_cpu(model_folder, no_ray):
    [recipe] = blocks_of(GPU, "fence")
    save_as_hotpotqa(Path("data/hotpot_qa/distractor"))
    save_recipe("gpu.yaml", recipe, model_folder, env={"max_action_tokens": 8, "max_context_tokens": 1024})
    smaller = {yaml.safe_load(recipe)["model"]["name"]: model_folder, "run.steps=300": "run.steps=3"}
    results = follow([smaller.get(word, word) for word in command] for command in commands_of(GPU, "raypipe"))

    assert [each["steps"] for each in results["train gpu.yaml"]] == [3, 2, 2, 3]
    assert audit("runs/first")["trained"] == 6
    assert {each["name"] for each in results["runs"][0]["runs"]} == {"trial", "first"}
    [comparison] = results["compare evals/base"]
    assert len(comparison["groups"]) == 2
    assert comparison["questions"] == len(lines(Path("data/hotpotqa/test.jsonl")))
    assert results["export runs/first"][0]["step"] == 3
