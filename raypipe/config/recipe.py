"""Every key of a recipe, with its default and its bounds. A part receives only its own section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Share = Annotated[float, Field(ge=0, lt=1)]
Files = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
]
Split = Literal["validation", "test"]
Advantage = Literal["tree+group", "tree", "group"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class RunConfig(Section):
    name: str = "run"
    dir: str | None = None
    steps: PositiveInt = 100
    seed: NonNegativeInt = 0
    checkpoint_every: PositiveInt = 50
    timeout_s: PositiveFloat = 3600


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=256)
    alpha: PositiveInt = 32


class ModelConfig(Section):
    name: str = Field(min_length=1)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lora: LoraConfig | None = None


class WorldConfig(Section):
    people: int = Field(600, ge=20, le=20_000)
    towns: int = Field(120, ge=2, le=5_000)
    withheld: Share = 0.0
    seed: NonNegativeInt = 0


class DataConfig(Section):
    train: Files = []
    validation: Files = []
    test: Files = []
    corpus: str | None = None
    world: WorldConfig | None = None
    validation_share: Share = 0.05
    epochs: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.world is None and not self.train:
            raise ValueError("set data.train and data.corpus, or data.world for the sample world")
        return self


class SearchEnvConfig(Section):
    kind: Literal["search"] = "search"
    think: bool = True
    instructions: str | None = None
    max_turns: PositiveInt = 3
    max_action_tokens: PositiveInt = 500
    max_observation_tokens: int = Field(500, ge=32)
    max_context_tokens: PositiveInt = 4096

    @model_validator(mode="after")
    def _action_fits(self) -> Self:
        if self.max_action_tokens >= self.max_context_tokens:
            raise ValueError("max_action_tokens must be less than max_context_tokens")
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


ExpansionConfig = ChainsConfig | RandomExpansionConfig


class AnswerRewardConfig(Section):
    kind: Literal["answer"] = "answer"
    metric: Literal["em", "f1"] = "em"


class GeneratorConfig(Section):
    workers: PositiveInt = 1
    max_workers: PositiveInt | None = None
    engine: Literal["auto", "torch", "vllm"] = "auto"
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


class Bm25Config(Section):
    kind: Literal["bm25"] = "bm25"
    top_k: PositiveInt = 3
    max_workers: PositiveInt = 1


class DenseConfig(Section):
    kind: Literal["dense"] = "dense"
    top_k: PositiveInt = 3
    max_workers: PositiveInt = 1
    encoder: str = "intfloat/e5-base-v2"
    gpus: NonNegativeInt = 0


RetrieverConfig = Bm25Config | DenseConfig


class ToolsConfig(Section):
    workers: PositiveInt = 1
    timeout_s: PositiveFloat = 60
    attempts: PositiveInt = 3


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
    epochs: PositiveInt = 2
    batch_size: PositiveInt = 4
    lr: PositiveFloat = 1e-4

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.file is None and self.demonstrations is None:
            raise ValueError("set warm_start.file, or warm_start.demonstrations to derive that many")
        return self


class EvalConfig(Section):
    every: PositiveInt = 20
    splits: list[Split] = ["validation", "test"]
    limit: PositiveInt | None = None


class TrackingConfig(Section):
    uri: str | None = None
    experiment: str = Field("raypipe", min_length=1)


class ClusterConfig(Section):
    gpus: PositiveInt | None = None
    placement_s: PositiveFloat = 1800
    scale_s: PositiveFloat = 120


class Recipe(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig
    data: DataConfig
    env: SearchEnvConfig = SearchEnvConfig()
    expansion: ExpansionConfig = Field(RandomExpansionConfig(), discriminator="kind")
    reward: AnswerRewardConfig = AnswerRewardConfig()
    advantage: Advantage = "tree+group"
    generator: GeneratorConfig = GeneratorConfig()
    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")
    tools: ToolsConfig = ToolsConfig()
    judges: JudgesConfig = JudgesConfig()
    flow: FlowConfig = FlowConfig()
    learner: LearnerConfig = LearnerConfig()
    loss: LossConfig = LossConfig()
    warm_start: WarmStartConfig | None = None
    eval: EvalConfig = EvalConfig()
    tracking: TrackingConfig = TrackingConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.generator.cache_tokens < self.env.max_context_tokens:
            raise ValueError("generator.cache_tokens must be at least env.max_context_tokens")
        if self.learner.updates_per_step > self.flow.groups_per_step:
            raise ValueError("learner.updates_per_step cannot exceed flow.groups_per_step")
        if isinstance(self.expansion, ChainsConfig):
            trees, leaves = self.expansion.chains, 1
        else:
            trees = self.expansion.trees
            leaves = self.expansion.keep or 1 + self.expansion.rounds * self.expansion.branches
        if leaves == 1 and (trees == 1 or self.advantage == "tree"):
            raise ValueError("every advantage would be 0: the expansion leaves no two paths to compare")
        return self
