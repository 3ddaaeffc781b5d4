"""Every key of a recipe, with its default and its bounds. A part receives only its own section."""

import os
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raypipe.config.plugin import PluginConfig
from raypipe.config.search import Bm25Config, DenseConfig, IndexConfig, RetrieverConfig, ToolsConfig
from raypipe.config.section import Files, Section, Share, Url, refuse_key

MOST_REPAIRS = 10
JUDGE_KEY = "RAYPIPE_JUDGE_KEY"

Split = Literal["validation", "test"]
Advantage = Literal["tree+group", "tree", "group"]
Metric = Literal["em", "f1", "judged"]
Device = Literal["auto", "cpu", "cuda"]
Engine = Literal["auto", "torch", "vllm"]


class RunConfig(Section):
    name: str = "run"
    dir: str | None = None
    steps: PositiveInt = 100
    seed: NonNegativeInt = 0
    checkpoint_every: PositiveInt = 50
    keep_checkpoints: PositiveInt = 3
    fork: str | None = None
    deterministic: bool = False
    restarts: NonNegativeInt = 10
    stop_on_collapse: bool = False
    timeout_s: PositiveFloat = 3600


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=256)
    alpha: PositiveInt = 32


class ModelConfig(Section):
    name: str = Field(min_length=1)
    device: Device = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lora: LoraConfig | None = None


class WorldConfig(Section):
    people: int = Field(600, ge=20, le=20_000)
    towns: int = Field(120, ge=2, le=5_000)
    withheld: Share = 0.0
    seed: NonNegativeInt = 0


class FunctionsConfig(Section):
    each: int = Field(4, ge=1, le=100)
    seed: NonNegativeInt = 0


class DataConfig(Section):
    train: Files = []
    validation: Files = []
    test: Files = []
    corpus: str | None = None
    world: WorldConfig | None = None
    functions: FunctionsConfig | None = None
    validation_share: Share = 0.05
    epochs: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not (self.world or self.functions or self.train or self.test):
            raise ValueError("set data.train and data.corpus, or data.world for the sample world")
        return self


class _EnvConfig(Section):
    max_action_tokens: PositiveInt = 500
    max_observation_tokens: int = Field(500, ge=32)
    max_context_tokens: PositiveInt = 4096

    @model_validator(mode="after")
    def _action_fits(self) -> Self:
        if self.max_action_tokens >= self.max_context_tokens:
            raise ValueError("max_action_tokens must be less than max_context_tokens")
        return self


class SearchEnvConfig(_EnvConfig):
    kind: Literal["search"] = "search"
    instructions: str | None = None
    dialect: Literal["search-r1", "bapo"] = "search-r1"
    think: bool = True
    abstain: bool = False
    max_turns: PositiveInt = 3


class CodeEnvConfig(_EnvConfig):
    kind: Literal["code"] = "code"
    instructions: str | None = None
    think: bool = False


class PluginEnvConfig(PluginConfig, _EnvConfig):
    max_turns: PositiveInt = 3


EnvConfig = SearchEnvConfig | CodeEnvConfig | PluginEnvConfig


class SandboxConfig(Section):
    kind: Literal["local", "fusion", "unsafe"] = "local"
    url: Url | None = None
    cpu_s: PositiveInt = 10
    memory_mb: int = Field(1024, ge=128, le=1 << 20)
    file_mb: int = Field(16, ge=1, le=1024)
    concurrency: PositiveInt | None = None

    @property
    def wall_s(self) -> int:
        """Longer, so that a busy machine does not fail a correct program."""
        return 3 * self.cpu_s

    @property
    def slots(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.concurrency or (32 if self.kind == "fusion" else cores)

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if (self.kind == "fusion") != (self.url is not None):
            raise ValueError("sandbox.kind=fusion and sandbox.url go together")
        return self


class ChainsConfig(Section):
    kind: Literal["chains"] = "chains"
    chains: PositiveInt = 4


class RandomExpansionConfig(Section):
    kind: Literal["random"] = "random"
    trees: PositiveInt = 2
    branches: PositiveInt = 2
    rounds: NonNegativeInt = 1
    keep: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_enough_leaves(self) -> Self:
        leaves = 1 + self.rounds * self.branches
        if self.keep is not None and self.keep > leaves:
            raise ValueError(
                f"keep is {self.keep}, but a tree has only 1 + rounds * branches = {leaves} leaves"
            )
        return self


class ThompsonConfig(Section):
    kind: Literal["thompson"] = "thompson"
    children: int = Field(8, ge=2)
    budget: PositiveInt = 20
    depth: PositiveInt = 5
    confidence: NonNegativeFloat = 2
    selection: Literal["thompson", "uniform", "greedy"] = "thompson"


ExpansionConfig = ChainsConfig | RandomExpansionConfig | ThompsonConfig | PluginConfig


class AnswerRewardConfig(Section):
    kind: Literal["answer"] = "answer"
    metric: Metric = "em"


class CorrectnessRewardConfig(Section):
    kind: Literal["correctness"] = "correctness"
    metric: Metric = "f1"


class TestsRewardConfig(Section):
    kind: Literal["tests"] = "tests"
    codebleu: float = Field(0.5, ge=0, le=1)


class LearnedRewardConfig(Section):
    kind: Literal["learned"] = "learned"
    model: str = Field(min_length=1)
    min_pearson: float = Field(0.85, ge=-1, le=1)
    device: Device = "auto"


SearchRewardConfig = AnswerRewardConfig | CorrectnessRewardConfig
RewardConfig = SearchRewardConfig | TestsRewardConfig | LearnedRewardConfig | PluginConfig


class BoundaryConfig(Section):
    bonus: NonNegativeFloat = 0.5
    stage_modulator: bool = True
    idk_share: float = Field(0.05, ge=0, le=1)
    patience: PositiveInt = 5
    sample_modulator: bool = True
    redraws: NonNegativeInt = 2


class LlmJudgeConfig(Section):
    model: str = Field(min_length=1)
    url: Url | None = None
    key_variable: str | None = None
    temperature: NonNegativeFloat | None = 0.0
    timeout_s: PositiveFloat = 60
    attempts: PositiveInt = 4
    engine: Engine = "auto"
    device: Device = "auto"
    concurrency: PositiveInt = 32
    give_up_s: PositiveFloat = 600
    cache: bool = True

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, value: Any) -> Any:
        return refuse_key(value, JUDGE_KEY)


class GeneratorConfig(Section):
    workers: PositiveInt = 1
    max_workers: PositiveInt | None = None
    engine: Engine = "auto"
    tensor_parallel: PositiveInt = 1
    gpu_memory: float | None = Field(0.85, gt=0, le=1)
    temperature: PositiveFloat = 1.0
    cache_tokens: PositiveInt = 32_768
    batch_tokens: PositiveInt = 1024
    max_groups: PositiveInt = 64

    @model_validator(mode="before")
    @classmethod
    def _refuses_truncation(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() & {"top_p", "top_k"}:
            raise ValueError(
                "top_p and top_k are refused: the learner scores the whole vocabulary, "
                "so truncated sampling would bias every importance weight"
            )
        return value

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if self.max_workers and self.max_workers < self.workers:
            raise ValueError("max_workers must be at least workers, which is the minimum")
        if self.tensor_parallel > 1 and self.engine == "torch":
            raise ValueError("tensor_parallel above 1 needs the vllm engine")
        return self


class JudgesConfig(Section):
    workers: PositiveInt = 1


class FlowConfig(Section):
    groups_per_step: PositiveInt = 8
    max_staleness: NonNegativeInt = 1
    max_queue_bytes: PositiveInt = 2**30
    lease_s: PositiveFloat = 1200
    attempts: PositiveInt = 3


class LearnerConfig(Section):
    workers: PositiveInt = 1
    lr: PositiveFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.01
    grad_clip: PositiveFloat = 1.0
    micro_batch_tokens: PositiveInt = 4096
    updates_per_step: PositiveInt = 1
    zero: int = Field(1, ge=1, le=3)
    offload: Literal["none", "optimizer", "all"] = "none"
    recompute: bool = False
    attention: Literal["auto", "flex", "sdpa"] = "auto"

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload == "all" and self.zero != 3:
            raise ValueError("offload=all moves the weights too, which needs learner.zero=3")
        return self


class LossConfig(Section):
    clip_low: Share = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: float = Field(3.0, gt=1)
    importance_cap: PositiveFloat = 2.0
    importance_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    kl: NonNegativeFloat = 0.0
    entropy: NonNegativeFloat = 0.0
    average: Literal["token", "path"] = "token"

    @model_validator(mode="after")
    def _band_holds_one(self) -> Self:
        if self.importance_band and not self.importance_band[0] < 1 < self.importance_band[1]:
            raise ValueError("importance_band must be [low, high] with low < 1 < high")
        return self


class WarmStartConfig(Section):
    file: str | None = None
    demonstrations: PositiveInt | None = None
    abstentions: NonNegativeInt = 0
    epochs: PositiveInt = 2
    batch_size: PositiveInt = 4
    lr: PositiveFloat = 1e-4

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.file is None and self.demonstrations is None:
            raise ValueError("set warm_start.file, or warm_start.demonstrations to derive that many")
        if self.file is None and self.abstentions > (self.demonstrations or 0):
            raise ValueError("abstentions are among the demonstrations, so there cannot be more of them")
        return self


class EvalConfig(Section):
    every: PositiveInt = 20
    validation_every: PositiveInt | None = None
    splits: list[Split] = ["validation", "test"]
    limit: PositiveInt | None = None
    validation_limit: PositiveInt | None = None
    # For code. A question gets one greedy answer.
    samples: PositiveInt = 10
    temperature: NonNegativeFloat = 0.6
    repairs: int = Field(2, ge=0, le=MOST_REPAIRS)

    def period(self, split: str) -> int:
        return self.validation_every if split == "validation" and self.validation_every else self.every

    def most(self, split: str) -> int | None:
        limits = [self.limit, self.validation_limit if split == "validation" else None]
        return min(filter(None, limits), default=None)

    def due(self, step: int) -> list[Split]:
        return [split for split in dict.fromkeys(self.splits) if step % self.period(split) == 0]


class TrackingConfig(Section):
    uri: str | None = None
    experiment: str = Field("raypipe", min_length=1)


class ClusterConfig(Section):
    gpus: PositiveInt | None = None
    placement_s: PositiveFloat = 1800
    scale_s: PositiveFloat = 120
    silence_s: PositiveFloat = 300


class ScoreSettings(Section):
    llm_judge: LlmJudgeConfig | None = None
    tracking: TrackingConfig = TrackingConfig()


class GradeSettings(Section):
    sandbox: SandboxConfig = SandboxConfig()


class Recipe(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig
    data: DataConfig
    env: EnvConfig = Field(SearchEnvConfig(), discriminator="kind")
    expansion: ExpansionConfig = Field(RandomExpansionConfig(), discriminator="kind")
    reward: RewardConfig = Field(AnswerRewardConfig(), discriminator="kind")
    boundary: BoundaryConfig | None = None
    advantage: Advantage = "tree+group"
    generator: GeneratorConfig = GeneratorConfig()
    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")
    sandbox: SandboxConfig = SandboxConfig()
    tools: ToolsConfig = ToolsConfig()
    judges: JudgesConfig = JudgesConfig()
    llm_judge: LlmJudgeConfig | None = None
    flow: FlowConfig = FlowConfig()
    learner: LearnerConfig = LearnerConfig()
    loss: LossConfig = LossConfig()
    warm_start: WarmStartConfig | None = None
    eval: EvalConfig = EvalConfig()
    tracking: TrackingConfig = TrackingConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def is_code(self) -> bool:
        return self.env.kind == "code"

    @property
    def index(self) -> IndexConfig | None:
        """The index that the run itself serves, if its agent searches one."""
        is_served = self.env.kind == "search" and isinstance(self.retriever, IndexConfig)
        return self.retriever if is_served else None  # type: ignore[return-value]

    @property
    def uses_world_corpus(self) -> bool:
        data = self.data
        return bool(self.index and not self.index.index and not data.corpus and data.world and not data.train)

    def plugins(self, trains: bool = True) -> dict[str, PluginConfig]:
        """Those that are used, by section. An evaluation grows no trees and pays no reward."""
        used = ["env", *["retriever"] * (self.env.kind == "search"), *("expansion", "reward") * trains]
        return {name: section for name, section in self if name in used and isinstance(section, PluginConfig)}

    @property
    def is_judged(self) -> bool:
        return isinstance(self.reward, SearchRewardConfig) and self.reward.metric == "judged"

    @model_validator(mode="after")
    def _parts_suit_the_environment(self) -> Self:
        unsuited: dict[str, object]
        if self.is_code:
            unsuited = {
                f"reward.kind={self.reward.kind} (set it to tests)": isinstance(
                    self.reward, SearchRewardConfig
                ),
                "boundary": self.boundary,
                "llm_judge": self.llm_judge,
                "data.world": self.data.world,
                "data.corpus": self.data.corpus,
                "warm_start.file": self.warm_start and self.warm_start.file,
                "warm_start.abstentions": self.warm_start and self.warm_start.abstentions,
            }
        else:
            unsuited = {
                f"reward.kind={self.reward.kind}": self.reward.kind in ("tests", "learned"),
                "warm_start (set it to null)": self.env.kind == "plugin" and self.warm_start,
                "expansion.kind=thompson": isinstance(self.expansion, ThompsonConfig),
                "data.functions": self.data.functions,
            }
        if keys := [key for key, is_set in unsuited.items() if is_set]:
            raise ValueError(f"env.kind is {self.env.kind}, which does not go with {', '.join(keys)}")
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.generator.cache_tokens < self.env.max_context_tokens:
            raise ValueError("generator.cache_tokens must be at least env.max_context_tokens")
        if self.learner.updates_per_step > self.flow.groups_per_step:
            raise ValueError("learner.updates_per_step cannot exceed flow.groups_per_step")
        if (
            isinstance(self.index, DenseConfig)
            and self.index.gpus
            and self.index.structure not in (None, "flat")
        ):
            raise ValueError("only a flat index is searched on GPUs: set retriever.gpus=0")
        if self.run.deterministic and (self.flow.max_staleness or self.generator.engine == "vllm"):
            raise ValueError("run.deterministic needs flow.max_staleness=0 and the torch engine")
        if self.is_judged and self.llm_judge is None:
            raise ValueError("reward.metric=judged needs a judge: set llm_judge.model")
        if self.boundary and self.boundary.stage_modulator and "validation" not in self.eval.splits:
            raise ValueError("boundary.stage_modulator reads the validation split: add it to eval.splits")
        if self.boundary and self.reward.kind == "plugin":
            raise ValueError("boundary adds to the correctness of a built-in reward, and not to a plug-in's")
        if isinstance(self.expansion, PluginConfig):
            return self
        if isinstance(self.expansion, ChainsConfig):
            trees, leaves = self.expansion.chains, 1
        elif isinstance(self.expansion, ThompsonConfig):
            trees, leaves = 1, self.expansion.children
        else:
            trees = self.expansion.trees
            leaves = self.expansion.keep or 1 + self.expansion.rounds * self.expansion.branches
        if leaves == 1 and (trees == 1 or self.advantage == "tree"):
            raise ValueError("every advantage would be 0: the expansion leaves no two paths to compare")
        return self
