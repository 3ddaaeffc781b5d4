"""`raypipe data pull`, through huggingface_hub, against a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from raypipe.commands.data_pull import files_named
from raypipe.config.loading import shipped_recipes
from raypipe.tasks.answers.task import QuestionReader
from tests.command import refusal_of
from tests.json_server import json_server

HUB = {
    ("RUC-NLPIR/FlashRAG_datasets", "popqa/test.jsonl"): b'{"question": "Who?", "golden_answers": ["007"]}',
    ("PeterJinGo/wiki-18-e5-index", "part_aa"): b"a" * 700_000,
    ("PeterJinGo/wiki-18-e5-index", "part_ab"): b"b" * 500_000,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPIPE_HOME", str(tmp_path))

    def reply(request):
        repository, _, rest = request.path.removeprefix("/datasets/").partition("/resolve/")
        file = rest.partition("/")[2]
        if (content := HUB.get((repository, file))) is None or (request.method, file) in server.broken:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": "1" * 40, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def pull(*arguments):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": server.root, "HF_HOME": f"{tmp_path}/hf", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "jobs.cli", "data", "pull", *arguments, "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    with json_server(reply) as server:
        server.broken, server.pull = set(), pull
        server.fetched = lambda: [
            r.path.rpartition("/")[2] for r in server.requests if r.method == "GET" and "/resolve/" in r.path
        ]
        yield server


def test_the_size_comes_first_and_a_broken_download_goes_on_where_it_stopped(hub, tmp_path):
    assert "Run `raypipe data pull popqa-test`" in refusal_of("data", "check", "pulled:popqa-test")
    sized = hub.pull("PopQA", "wiki-18-index", "--size-only")
    assert (json.loads(sized.stdout)["bytes"], hub.fetched()) == (sum(map(len, HUB.values())), [])
    hub.broken.add(("GET", "part_ab"))
    stopped = hub.pull("popqa", "wiki-18-index")
    assert (stopped.returncode, (tmp_path / "data/wiki-18-index").exists()) == (2, False)
    assert stopped.stderr.index("1.2 MB to fetch") < stopped.stderr.index("could not be fetched")
    hub.broken.clear()
    assert list(json.loads(hub.pull("popqa", "wiki-18-index").stdout)["files"]) == [
        "pulled:popqa-test",
        "pulled:wiki-18-index",
    ]
    assert hub.fetched() == ["test.jsonl", "part_aa", "part_ab", "part_ab"]
    assert (tmp_path / "data/wiki-18-index").read_bytes() == b"a" * 700_000 + b"b" * 500_000
    (problem,) = QuestionReader().read_all(["pulled:popqa-test"])
    assert (problem.dataset, problem.answers) == ("popqa-test", ("007",))


def test_a_recipe_stands_for_its_files_and_a_wrong_name_gets_a_hint():
    assert len(files_named(shipped_recipes())) == 17
    assert files_named(["bapo/qwen2.5-3b"]) == files_named(["wiki-18"]) == ["wiki-18-corpus", "wiki-18-index"]
    assert "Did you mean hotpotqa?" in refusal_of("data", "pull", "hotpot")


def test_a_recipes_column_mapping_is_no_part_of_a_files_name(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text(
        "{extends: two-hops, data: {train: 'pulled:nq-train#answer=a'}}"
    )
    assert files_named([str(recipe)]) == ["nq-train"]
