"""A whole task family in one file, to show that nothing else needs to learn its name."""

import json
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Literal

import pytest

from actors.driver.evaluation import run_evaluation
from actors.driver.run import run_recipe
from raypipe.commands.closing import closing_words
from raypipe.config.env import ENV_KINDS, EnvConfig
from raypipe.config.loading import load_recipe
from raypipe.data.records import to_json_lines
from raypipe.evaluation.metrics import COSTS, Metric
from raypipe.evaluation.predictions import Prediction
from raypipe.launch.eval_inputs import EvalRequest
from raypipe.problem import Problem
from raypipe.protocols.environment import Outcome, prompt_node
from raypipe.protocols.reward import Score
from raypipe.services.base import Resources, Service
from raypipe.tasks.base import Task, ToolCall
from raypipe.tasks.reader import Reader
from tests.audit import audit, lines
from tests.command import refusal_of, result_of
from tests.reporting.viewing.test_content import content_of


class ToyConfig(EnvConfig):
    task = f"{__name__}:ToyTask"

    kind: Literal["toy"] = "toy"
    unit: int = 1  # what one character counts for


class ToyReader(Reader):
    kind = "lengths"

    def problem(self, record, dataset, row):
        return Problem(dataset, str(row), f"Write {record.text('length')}.", (record.text("length"),))

    def recognises(self, location):
        return "length" in next(self.scan(location)).fields


class Ruler(Service):
    name, topic, tool = "ruler", "ruler", "measure"

    def __init__(self, unit):
        self.unit = unit

    def check(self):
        return f"a character counts for {self.unit}"

    def identity(self):
        return {"ruler": str(self.unit)}

    def resources(self):
        return Resources(concurrency=8)

    def start(self):
        async def measure(text):
            return self.unit * len(text)

        return measure


class ToyEnv:
    stop = ()

    def __init__(self, config, tokenizer, measure):
        self.config, self.tokenizer, self.measure = config, tokenizer, measure
        self.max_action_tokens = config.max_action_tokens

    async def root(self, problem):
        return prompt_node(
            self.tokenizer.encode(problem.question), {"question": problem.question}, self.config
        )

    async def step(self, problem, path, action_ids):
        text = self.tokenizer.decode_action(action_ids)
        return Outcome(
            {"answer": text, "nearness": -abs(await self.measure(text) - int(problem.answers[0]))}, done=True
        )


class Nearness:
    async def score(self, problem, path):
        return Score(path[-1].info["nearness"], {})


class ToyTask(Task):
    """The agent writes a text of the length that it is asked for."""

    metrics = (Metric("nearness", "nearness to the length", is_headline=True), *COSTS)
    reader = ToyReader()

    def services(self, trains=True):
        return {"ruler": Ruler(self.recipe.env.unit)}

    def make_env(self, tokenizer, tools):
        return ToyEnv(self.recipe.env, tokenizer, tools["ruler"])

    def make_reward(self, scorers):
        return Nearness()

    def tool_calls(self, node):
        return [ToolCall("measure", {"text": node.info["answer"]})] if node.action_ids else []

    async def predict(self, agent, problem):
        (path,) = await self.solve(agent, problem, seed=0)
        info = path[-1].info
        return Prediction.of(
            problem, prediction=info["answer"], scores={"nearness": info["nearness"]}, **self.cost(path)
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder, in_process):
    folder = tmp_path_factory.mktemp("toy")
    (folder / "lengths.jsonl").write_bytes(to_json_lines({"length": n} for n in range(2, 10)))
    files = ", ".join(f"{split}: {folder}/lengths.jsonl" for split in ("train", "validation", "test"))
    (folder / "toy.yaml").write_text(f"""
        run: {{dir: {folder}/run, steps: 4, checkpoint_every: 1, keep_checkpoints: 9}}
        model: {{name: {model_folder}, precision: fp32, device: cpu}}
        data: {{{files}}}
        env: {{kind: toy, unit: 2, max_action_tokens: 4, max_context_tokens: 64}}
        learner: {{lr: 0.02}}
        eval: {{every: 1}}
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENV_KINDS, "toy", ToyConfig)
        recipe = load_recipe(str(folder / "toy.yaml"))
        yield SimpleNamespace(
            folder=folder, dir=folder / "run", recipe=recipe, summary=run_recipe(recipe, in_process)
        )


def nearness(run, step):
    rows = lines(run.dir / f"eval/test-{step:06d}.jsonl")
    return fmean(-abs(2 * len(row["prediction"]) - length) for length, row in enumerate(rows, 2))


def test_it_trains_and_its_own_metric_chooses_the_best_checkpoint(run):
    assert audit(run.dir) == {"trained": 32, "dropped": 0, "open": 0}
    assert [entry["nearness"] for entry in run.summary["eval"]] == [nearness(run, step) for step in range(5)]
    assert run.summary["best_checkpoint"] == max(range(1, 5), key=lambda step: (nearness(run, step), step))
    assert run.summary["inputs"]["ruler"] == "2"
    step = lines(run.dir / "metrics.jsonl")[1]
    assert (step["rollout/tool_calls"], step["learner/grad_norm"] > 0) == (8 * 6, True)
    assert f"nearness to the length {nearness(run, 0):.3f} ->" in closing_words(
        run.summary, run.recipe, "toy.yaml"
    )


def test_it_is_evaluated_scored_and_compared(run, in_process):
    report = run_evaluation(EvalRequest(str(run.dir), out=f"{run.folder}/eval"), in_process)
    scored = result_of("score", report["predictions"], "--no-mlflow")
    assert (
        report["nearness"] == scored["nearness"] == scored["accuracy"] == scored["reward"] == nearness(run, 4)
    )
    compared = result_of(
        "compare", run.dir, run.folder / "eval", "--metric=nearness", "--out", run.folder / "both.html"
    )
    assert compared["groups"][1]["difference"]["nearness"] == {"mean": 0, "low": 0, "high": 0}
    assert "nearness to the length" in json.dumps(content_of(compared["path"])["tabs"]["Learning"])


def test_it_is_viewed(run):
    tabs = content_of(result_of("view", run.dir)["path"])["tabs"]
    headlines, _, charts, _ = tabs["Learning"]
    assert headlines["figures"][0][:2] == [
        "test nearness to the length",
        f"{nearness(run, 0):.3f} → {nearness(run, 4):.3f}",
    ]
    assert [chart["title"] for chart in charts["charts"]] == [
        "nearness to the length",
        "reward",
        "tokens",
        "tool calls",
    ]
    assert fmean(row["answers"][-1]["score"] for row in tabs["Before and after"][0]["rows"]) == nearness(
        run, 4
    )
    assert len(tabs["Trees"][0]["groups"]) == 32


def test_the_other_commands_know_it(run):
    assert (
        result_of("plan", run.folder / "toy.yaml")["checks"]["ruler"]["detail"] == "a character counts for 2"
    )
    checked = result_of("data", "check", run.folder / "lengths.jsonl", "--recipe", run.folder / "toy.yaml")
    assert (checked["kind"], checked["rows"], checked["prompt"]) == ("lengths", 8, "Write 2.")
    assert (
        "nearness to the length"
        in Path(result_of("export", run.dir, run.folder / "export")["path"], "README.md").read_text()
    )
    assert "does not go with data.world" in refusal_of("plan", run.folder / "toy.yaml", "data.world={}")
    assert "Did you mean env.unit?" in refusal_of("plan", run.folder / "toy.yaml", "env.units=1")
