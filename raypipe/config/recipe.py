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
    """See docs/reliability.md for resuming, forking and the signs of collapse."""

    name: str = "run"  # the name in MLflow; a recipe file that sets none gives its own name
    dir: str | None = None  # a path or URI: empty, or a run to resume; if null, a new folder in `runs/`
    steps: PositiveInt = 100  # batches to train
    seed: NonNegativeInt = 0  # decides the order of the problems and all sampling
    checkpoint_every: PositiveInt = 50  # steps between checkpoints; there is always one at the end
    keep_checkpoints: PositiveInt = 3  # the newest that are kept, besides the best on validation
    fork: str | None = None  # a run or a checkpoint, whose weights and Adam moments start this one
    # the same weights bit for bit, slowly; needs `flow.max_staleness=0` and the torch engine
    deterministic: bool = False
    restarts: NonNegativeInt = 10  # rollbacks allowed with no new checkpoint between them
    stop_on_collapse: bool = False  # whether a sign of collapse saves a checkpoint and ends the run
    timeout_s: PositiveFloat = 3600  # the longest that any one thing is waited for


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=256)  # the adapter's rank
    alpha: PositiveInt = 32  # the adapter's output is scaled by `alpha / rank`


class ModelConfig(Section):
    name: str = Field(min_length=1)  # a folder or a hub name, with safetensors weights
    device: Device = "auto"  # `auto` is `cuda` if Ray has a GPU at the start
    # `auto` is bf16 where the processor has instructions for it
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lora: LoraConfig | None = None  # if set, only an adapter is trained, on every linear layer but the output


class WorldConfig(Section):
    # two questions each; 20% of people are for test and 10% for validation
    people: int = Field(600, ge=20, le=20_000)
    towns: int = Field(120, ge=2, le=5_000)  # the towns that they are born in
    withheld: Share = 0.0  # the share of people who are asked about but left out of the corpus
    hops: int = Field(2, ge=2, le=3)  # the most searches that a question needs
    distractors: int = Field(0, ge=0, le=5)  # passages about each subject that answer nothing
    seed: NonNegativeInt = 0  # decides the names and the facts


class FunctionsConfig(Section):
    # problems for each of 240 templates, of which 25% are for test and 10% for validation
    each: int = Field(4, ge=1, le=100)
    seed: NonNegativeInt = 0  # decides the problems


class DataConfig(Section):
    """See docs/recipes.md#files for the layouts, and docs/code.md#problems for those of code."""

    train: Files = []  # the problems to train on
    validation: Files = []  # those that choose the best checkpoint and BAPO's stage
    test: Files = []  # those that are only reported on
    corpus: str | None = None  # the passages to search: a file or a folder
    world: WorldConfig | None = None  # the sample world, used when `data.train` is not set
    functions: FunctionsConfig | None = None  # generated code problems, used when `data.train` is not set
    validation_share: Share = 0.05  # held out of `data.train` when `data.validation` is not set
    # passes over the problems, after which the run ends early; if null, no limit
    epochs: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if not (self.world or self.functions or self.train or self.test):
            raise ValueError("set data.train and data.corpus, or data.world for the sample world")
        return self


class _EnvConfig(Section):
    max_action_tokens: PositiveInt = 500  # the most that the model writes in one turn
    max_observation_tokens: int = Field(500, ge=32)  # where an observation, or for code the feedback, is cut
    max_context_tokens: PositiveInt = 4096  # the most in a whole path, with its prompt

    @model_validator(mode="after")
    def _action_fits(self) -> Self:
        if self.max_action_tokens >= self.max_context_tokens:
            raise ValueError("max_action_tokens must be less than max_context_tokens")
        return self


class SearchEnvConfig(_EnvConfig):
    # the agent searches, then answers; see docs/methods.md#the-search-environment
    kind: Literal["search"] = "search"
    # replaces all the built-in text before the question; a row's own `prompt` replaces both
    instructions: str | None = None
    dialect: Literal["search-r1", "bapo"] = "search-r1"  # whose prompt, tags and rules of form
    think: bool = True  # whether `<think>` is asked for and required
    abstain: bool = False  # whether the built-in instructions offer "I don't know"
    max_turns: PositiveInt = 3  # searches or invalid actions before the last chance to answer


class CodeEnvConfig(_EnvConfig):
    kind: Literal["code"] = "code"  # the agent writes or repairs a program; see docs/code.md
    instructions: str | None = None  # text to put before the problem
    think: bool = False  # whether text may come before the program


class PluginEnvConfig(PluginConfig, _EnvConfig):
    max_turns: PositiveInt = 3  # observations before the last chance to answer


EnvConfig = SearchEnvConfig | CodeEnvConfig | PluginEnvConfig


class SandboxConfig(Section):
    """See docs/code.md#the-sandbox for what it guarantees."""

    # isolated on this machine; sent to SandboxFusion; or only limited, with all your rights
    kind: Literal["local", "fusion", "unsafe"] = "local"
    url: Url | None = None  # the SandboxFusion service, for `fusion` alone
    cpu_s: PositiveInt = 10  # a program's processor time; it gets three times that on the clock
    memory_mb: int = Field(1024, ge=128, le=1 << 20)  # a program's memory
    file_mb: int = Field(16, ge=1, le=1024)  # the most that a program prints, and that it writes to files
    # programs at once in each tool; if null, the cores, or 32 for `fusion`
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
    kind: Literal["chains"] = "chains"  # independent episodes, as in GRPO
    chains: PositiveInt = 4  # episodes for each problem


class RandomExpansionConfig(Section):
    # Tree-GRPO's branches from random nodes; see docs/methods.md#expansion
    kind: Literal["random"] = "random"
    trees: PositiveInt = 2  # trees for each problem, each begun as one chain (M)
    branches: PositiveInt = 2  # nodes of each tree that are continued in a round (N)
    rounds: NonNegativeInt = 1  # rounds of branching (L)
    keep: PositiveInt | None = None  # leaves of each tree that are scored and trained (K); if null, all

    @model_validator(mode="after")
    def _has_enough_leaves(self) -> Self:
        leaves = 1 + self.rounds * self.branches
        if self.keep is not None and self.keep > leaves:
            raise ValueError(
                f"keep is {self.keep}, but a tree has only 1 + rounds * branches = {leaves} leaves"
            )
        return self


class ThompsonConfig(Section):
    kind: Literal["thompson"] = "thompson"  # TGPR's search over programs; see docs/methods.md#tgpr
    children: int = Field(8, ge=2)  # programs sampled in one expansion
    budget: PositiveInt = 20  # the most expansions for a problem
    depth: PositiveInt = 5  # the most expansions from the start to any program
    confidence: NonNegativeFloat = 2  # how far a program's quality sways its draw (C)
    # how the next to expand is chosen; `uniform` and `greedy` are controls
    selection: Literal["thompson", "uniform", "greedy"] = "thompson"


ExpansionConfig = ChainsConfig | RandomExpansionConfig | ThompsonConfig | PluginConfig


class AnswerRewardConfig(Section):
    kind: Literal["answer"] = "answer"  # 0 to 1, for the answer and its form; see docs/methods.md#reward
    metric: Metric = "em"  # exact match, word F1, or the verdict of `llm_judge`


class CorrectnessRewardConfig(Section):
    kind: Literal["correctness"] = "correctness"  # BAPO's: the metric, or -1 for a malformed path
    metric: Metric = "f1"  # exact match, word F1, or the verdict of `llm_judge`


class TestsRewardConfig(Section):
    kind: Literal["tests"] = "tests"  # for code: the share of tests passed, mixed with CodeBLEU
    codebleu: float = Field(0.5, ge=0, le=1)  # CodeBLEU's weight; the tests have the rest


class LearnedRewardConfig(Section):
    kind: Literal["learned"] = "learned"  # for code: a model's score; see docs/code.md#the-reward-model
    model: str = Field(min_length=1)  # a folder that `raypipe code fit-reward` made
    min_pearson: float = Field(0.85, ge=-1, le=1)  # a model whose held-out correlation is lower is refused
    device: Device = "auto"  # `auto` follows `model.device`


SearchRewardConfig = AnswerRewardConfig | CorrectnessRewardConfig
RewardConfig = SearchRewardConfig | TestsRewardConfig | LearnedRewardConfig | PluginConfig


class BoundaryConfig(Section):
    """See docs/methods.md#bapo for the stages."""

    bonus: NonNegativeFloat = 0.5  # paid to a well-formed "I don't know" in a group with nothing correct
    stage_modulator: bool = True  # whether the stage decides on the bonus; if not, it is always paid
    # in exploration, the bonus is paid while a lower share of the batch abstains
    idk_share: float = Field(0.05, ge=0, le=1)
    patience: PositiveInt = 5  # validations in a row with no new best, after which the plateau starts
    sample_modulator: bool = True  # whether, on the plateau, a group with many distinct answers gets no bonus
    # the most new draws, on the plateau, of a group with nothing correct and no abstention
    redraws: NonNegativeInt = 2


class LlmJudgeConfig(Section):
    """See docs/evaluation.md#the-judge for which models will do."""

    model: str = Field(min_length=1)  # the endpoint's name for it, or a folder or a hub name
    url: Url | None = None  # an OpenAI-compatible endpoint; if null, the model is run locally
    key_variable: str | None = None  # the variable that holds the key; if null, `RAYPIPE_JUDGE_KEY`
    temperature: NonNegativeFloat | None = 0.0  # for an endpoint; null is not sent
    timeout_s: PositiveFloat = 60  # for one request to an endpoint
    attempts: PositiveInt = 4  # requests to an endpoint before a case is unscored
    engine: Engine = "auto"  # for a local judge; `auto` is vLLM on a GPU, if it is installed
    # for a local judge, which takes a GPU of its own or shares; `auto` follows `model.device`
    device: Device = "auto"
    concurrency: PositiveInt = 32  # cases at once, in the whole job
    give_up_s: PositiveFloat = 600  # the job ends when no verdict has come for this long
    cache: bool = True  # whether verdicts are kept in `$RAYPIPE_HOME/verdicts.db`

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, value: Any) -> Any:
        return refuse_key(value, JUDGE_KEY)


class GeneratorConfig(Section):
    """See docs/cluster.md#autoscaling for how the pool is sized."""

    workers: PositiveInt = 1  # the fewest generators in the pool
    max_workers: PositiveInt | None = None  # the most; if null, the same as `workers`
    engine: Engine = "auto"  # `auto` is vLLM on a GPU, if it is installed
    tensor_parallel: PositiveInt = 1  # for vLLM: the GPUs of each generator
    # for vLLM: how much of its GPUs it fills; if null, or they are shared, `cache_tokens` applies
    gpu_memory: float | None = Field(0.85, gt=0, le=1)
    temperature: PositiveFloat = 1.0  # for training's rollouts; top-p and top-k are refused
    cache_tokens: PositiveInt = 32_768  # the size of the KV cache, unless `gpu_memory` applies
    batch_tokens: PositiveInt = 1024  # the most in one forward pass
    max_groups: PositiveInt = 64  # groups, or evaluation questions, at once in each generator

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
    workers: PositiveInt = 1  # how many there are


class FlowConfig(Section):
    """See docs/architecture.md#admission-and-staleness for the rules."""

    groups_per_step: PositiveInt = 8  # problems in a batch
    max_staleness: NonNegativeInt = 1  # how many versions old a trained token may be; 0 is synchronous
    max_queue_bytes: PositiveInt = 2**30  # new work is held back while the waiting groups take this much
    lease_s: PositiveFloat = 1200  # a group with no result after this long is taken back
    attempts: PositiveInt = 3  # failed tries after which a problem is dropped


class LearnerConfig(Section):
    """See docs/cluster.md#plan-first for the memory that it needs."""

    workers: PositiveInt = 1  # data-parallel ranks, each with one GPU if any are used
    lr: PositiveFloat = 1e-6  # the learning rate, after the warm-up
    # `linear` and `cosine` fall towards 0 at `run.steps`
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0  # steps over which the rate rises to `lr`
    weight_decay: NonNegativeFloat = 0.01  # AdamW's
    grad_clip: PositiveFloat = 1.0  # the norm that the gradient is clipped to
    micro_batch_tokens: PositiveInt = 4096  # the most in one pack; a longer path gets a pack of its own
    updates_per_step: PositiveInt = 1  # optimizer updates that a batch is cut into, by whole groups
    zero: int = Field(1, ge=1, le=3)  # DeepSpeed's ZeRO stage
    # what moves to the host's memory; `all` needs stage 3
    offload: Literal["none", "optimizer", "all"] = "none"
    recompute: bool = False  # activation checkpointing
    # where the model allows, `auto` is FlexAttention on a GPU, and on a CPU blocks that see only ancestors
    attention: Literal["auto", "flex", "sdpa"] = "auto"

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload == "all" and self.zero != 3:
            raise ValueError("offload=all moves the weights too, which needs learner.zero=3")
        return self


class LossConfig(Section):
    """See docs/methods.md#loss for the formula."""

    clip_low: Share = 0.2  # the policy ratio is clipped at 1 minus this
    clip_high: NonNegativeFloat = 0.2  # the policy ratio is clipped at 1 plus this
    dual_clip: float = Field(3.0, gt=1)  # the most that the ratio counts for when the advantage is negative
    importance_cap: PositiveFloat = 2.0  # the cap on the weight that corrects for the sampler
    # `[low, high]`, around 1: a token whose weight is outside it gets a weight of 0
    importance_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    kl: NonNegativeFloat = 0.0  # the weight of the KL term, against the model at step 0
    entropy: NonNegativeFloat = 0.0  # the weight of the entropy bonus
    average: Literal["token", "path"] = "token"  # the mean over all tokens, or of each path's mean

    @model_validator(mode="after")
    def _band_holds_one(self) -> Self:
        if self.importance_band and not self.importance_band[0] < 1 < self.importance_band[1]:
            raise ValueError("importance_band must be [low, high] with low < 1 < high")
        return self


class WarmStartConfig(Section):
    """See docs/methods.md#warm-start for how demonstrations are derived."""

    file: str | None = None  # a file of demonstrations
    demonstrations: PositiveInt | None = None  # without a file, how many to derive from the training problems
    abstentions: NonNegativeInt = 0  # how many of those derived end in "I don't know"
    epochs: PositiveInt = 2  # passes over the demonstrations
    batch_size: PositiveInt = 4  # demonstrations in an update
    lr: PositiveFloat = 1e-4  # the learning rate of these updates

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.file is None and self.demonstrations is None:
            raise ValueError("set warm_start.file, or warm_start.demonstrations to derive that many")
        if self.file is None and self.abstentions > (self.demonstrations or 0):
            raise ValueError("abstentions are among the demonstrations, so there cannot be more of them")
        return self


class EvalConfig(Section):
    """A question gets one greedy answer. See docs/code.md#evaluation for programs."""

    every: PositiveInt = 20  # steps between evaluations; there is always one at step 0 and at the end
    validation_every: PositiveInt | None = None  # the same for validation alone; if null, `every`
    splits: list[Split] = ["validation", "test"]  # those that are evaluated
    limit: PositiveInt | None = None  # the size of a fixed sample of each split; if null, all
    validation_limit: PositiveInt | None = None  # a lower limit for validation alone
    samples: PositiveInt = 10  # for code: programs for each problem
    temperature: NonNegativeFloat = 0.6  # for code: what they are sampled at
    # for code: the most repairs of a program that fails a shown test
    repairs: int = Field(2, ge=0, le=MOST_REPAIRS)

    def period(self, split: str) -> int:
        return self.validation_every if split == "validation" and self.validation_every else self.every

    def most(self, split: str) -> int | None:
        limits = [self.limit, self.validation_limit if split == "validation" else None]
        return min(filter(None, limits), default=None)

    def due(self, step: int) -> list[Split]:
        return [split for split in dict.fromkeys(self.splits) if step % self.period(split) == 0]


class TrackingConfig(Section):
    uri: str | None = None  # if null, `MLFLOW_TRACKING_URI`, or else SQLite in `$RAYPIPE_HOME`
    experiment: str = Field("raypipe", min_length=1)  # the experiment that the run is listed in
    traces: NonNegativeInt = 1  # episodes of each step that become MLflow traces


class ClusterConfig(Section):
    """See docs/cluster.md for placement and autoscaling."""

    # the most that the fewest generators, the learner and a local judge or reward model take together
    gpus: PositiveInt | None = None
    placement_s: PositiveFloat = 1800  # the longest that a role waits for a node
    scale_s: PositiveFloat = 120  # the time over which scaling is judged
    silence_s: PositiveFloat = 300  # a role that is silent for this long counts as dead


class ScoreSettings(Section):
    """For `raypipe score`, which needs no whole recipe."""

    llm_judge: LlmJudgeConfig | None = None  # as in a recipe
    tracking: TrackingConfig = TrackingConfig()  # as in a recipe


class GradeSettings(Section):
    """For `raypipe code grade`, which needs no whole recipe."""

    sandbox: SandboxConfig = SandboxConfig()  # as in a recipe


class Recipe(Section):
    """The comment on each field, here and in the sections, is its meaning in docs/keys.md."""

    run: RunConfig = RunConfig()  # the run's length, directory and checkpoints
    model: ModelConfig  # the policy
    data: DataConfig  # the problems and the corpus
    # what the agent is asked, and what it can do
    env: EnvConfig = Field(SearchEnvConfig(), discriminator="kind")
    # how a problem's trees are grown
    expansion: ExpansionConfig = Field(RandomExpansionConfig(), discriminator="kind")
    reward: RewardConfig = Field(AnswerRewardConfig(), discriminator="kind")  # how a path is scored
    boundary: BoundaryConfig | None = None  # BAPO's reward for "I don't know"
    # whether a reward is standardised in its tree, in its group, or both and summed
    advantage: Advantage = "tree+group"
    generator: GeneratorConfig = GeneratorConfig()  # the actors that sample
    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")  # where the agent's searches go
    sandbox: SandboxConfig = SandboxConfig()  # where the agent's programs run
    tools: ToolsConfig = ToolsConfig()  # the actors that search, or run programs
    judges: JudgesConfig = JudgesConfig()  # the actors that score groups
    llm_judge: LlmJudgeConfig | None = None  # a model that says whether an answer is right
    flow: FlowConfig = FlowConfig()  # the queue between the generators and the learner
    learner: LearnerConfig = LearnerConfig()  # training with AdamW, under DeepSpeed
    loss: LossConfig = LossConfig()  # the clipped policy loss, and its other terms
    warm_start: WarmStartConfig | None = None  # supervised training on demonstrations, before step 0
    eval: EvalConfig = EvalConfig()  # evaluation on held-out problems
    tracking: TrackingConfig = TrackingConfig()  # what goes to MLflow
    cluster: ClusterConfig = ClusterConfig()  # limits on GPUs, and on waiting for nodes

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
