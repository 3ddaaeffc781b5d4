"""A recipe's task in one process, from one warm start that every side shares."""

import asyncio
import random
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist
from sides import device
from transformers import PreTrainedModel

from raypipe.agent import Agent
from raypipe.config.loading import load_recipe
from raypipe.data.files import write_dataset
from raypipe.data.world import generate_world
from raypipe.engines.torch_engine import TorchEngine
from raypipe.expansion.base import Expansion
from raypipe.learning.learner import Learner
from raypipe.models.loading import load_model
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Passage, Problem
from raypipe.protocols.engine import Engine
from raypipe.protocols.reward import score_group
from raypipe.services.retrieval.index import open_index
from raypipe.tasks.families import make_task
from raypipe.tasks.search.demonstrations import derive
from raypipe.tasks.user_code.advantage import advantage_rule
from raypipe.tree import Group, Tree
from raypipe.util.concurrency import together
from raypipe.util.cores import run_in_temporary_thread
from raypipe.util.storage import Folder, home

PATHS = 6  # of each problem


@dataclass(frozen=True)
class Timed:
    seconds: float
    groups: list[Group]


class Workload:
    def __init__(self, source: str = "two-hops") -> None:
        self.source, self.folder = source, home() / "benchmarks"
        self.folder.mkdir(parents=True, exist_ok=True)
        recipe = self.recipe = load_recipe(source, [f"model.device={device()}", "generator.gpu_memory=null"])
        self.task = make_task(recipe)
        self.tokenizer, self.splits = Tokenizer.of(recipe.model), self.task.load_splits()
        if recipe.data.world:
            write_dataset(generate_world(recipe.data.world), Folder(str(self.folder / "world")))
            self._index = open_index(
                str(self.folder / "world/corpus.jsonl"), recipe.index, home() / "indexes"
            )
        self.env = self.task.make_env(self.tokenizer, {"retriever": self._search})
        self.reward = self.task.make_reward({})
        self.model_config = recipe.model
        if recipe.warm_start:
            self.warm = self.folder / f"warm-{recipe.warm_start.demonstrations}"
            if not self.warm.exists():
                run_in_temporary_thread(self._warm_start)
            self.model_config = recipe.model.model_copy(update={"name": str(self.warm)})

    def search(self, query: str) -> list[Passage]:
        return [hit.passage for hit in self._index.search([query], self.recipe.index.top_k)[0]]

    def model(self) -> PreTrainedModel:
        return run_in_temporary_thread(lambda: load_model(self.model_config).to(device()))

    def engine(self, model: PreTrainedModel | None = None) -> TorchEngine:
        return run_in_temporary_thread(
            lambda: TorchEngine(model or self.model(), self.tokenizer, self.recipe.generator)
        )

    async def vllm(self, is_fixed: bool) -> Engine:
        """vLLM with a roomy cache. Call it in the event loop that will use it."""
        from raypipe.engines.vllm_engine import VllmEngine

        roomy = self.recipe.generator.model_copy(update={"cache_tokens": 32_768, "batch_tokens": 2048})
        return VllmEngine(
            self.model_config, self.tokenizer, roomy, self.recipe.env.max_context_tokens, is_fixed
        )

    def learner(self, model: PreTrainedModel, **changes: object) -> Learner:
        if not dist.is_initialized():
            backend = "nccl" if device() == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        config, temperature = (
            self.recipe.learner.model_copy(update=changes),
            self.recipe.generator.temperature,
        )
        return run_in_temporary_thread(
            lambda: Learner(model, config, self.recipe.loss, temperature, device=device())
        )

    def problems(self, batch: int, size: int | None = None) -> list[Problem]:
        return random.Random(batch).sample(self.splits["train"], size or self.recipe.flow.groups_per_step)

    async def grow(
        self, engine: Engine, expansion: Expansion, problems: Sequence[Problem], seeds: Sequence[int] = ()
    ) -> Timed:
        """Scored, and with their advantages."""

        async def grow_one(problem: Problem, seed: int) -> list[Tree]:
            async with Agent(engine, self.env, self.recipe.generator.temperature).on(problem, seed) as agent:
                return await expansion.grow(agent, problem, seed)

        started = time.monotonic()
        grown = await together(map(grow_one, problems, seeds or range(len(problems))))
        seconds, groups = time.monotonic() - started, []
        for problem, trees in zip(problems, grown, strict=True):
            groups.append(group := Group(len(groups), problem.dataset, problem.id, 0, trees))
            await score_group(self.reward, problem, group)
            advantage_rule(self.recipe)(group)
        return Timed(seconds, groups)

    def grow_once(self, engine: Engine, expansion: Expansion, problems: Sequence[Problem]) -> Timed:
        """The engine's threads end with it, so that they cannot slow another side."""
        with closing(engine):
            return run_in_temporary_thread(lambda: asyncio.run(self.grow(engine, expansion, problems)))

    def exact_match(self, weights: dict[str, torch.Tensor], questions: int | None = None) -> float:
        """On the held-out questions. Every side's weights are judged by this same engine."""
        model = self.model()
        assert not run_in_temporary_thread(
            lambda: model.load_state_dict(weights, strict=False)
        ).unexpected_keys
        with closing(self.engine(model)) as engine:
            asked = together(
                self.task.evaluate(Agent(engine, self.env, 0), each)
                for each in self.splits["test"][:questions]
            )
            return fmean(each.em for each in asyncio.run(asked))

    def overrides(self, folder: Path) -> list[str]:
        """For `raypipe train`, from the same warm start and with no evaluation."""
        settings = [
            f"model.name={self.model_config.name}",
            "warm_start=null",
            "eval.splits=[]",
            f"run.dir={folder}/run",
        ]
        return [*settings, f"tracking.uri=sqlite:///{self.folder}/mlflow.db"]

    async def _search(self, query: str) -> list[Passage]:
        return self.search(query)

    def _warm_start(self) -> None:
        config, model = self.recipe.warm_start, load_model(self.recipe.model)
        episodes, learner = (
            asyncio.run(derive(self.env, self.splits["train"], config, 0)),
            self.learner(model),
        )
        list(learner.warm_start(episodes, config, 0))
        weights = {name: value.clone() for name, value in learner.weights()}
        model = load_model(self.recipe.model)
        model.load_state_dict(weights, strict=False)
        model.save_pretrained(unfinished := self.folder / "unfinished")
        self.tokenizer.pretrained.save_pretrained(unfinished)
        shutil.move(unfinished, self.warm)
