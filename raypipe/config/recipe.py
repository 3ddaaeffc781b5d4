"""A whole recipe, and the rules between its sections."""

import dataclasses
from typing import Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from raypipe.config.data import DataConfig, EvalConfig
from raypipe.config.env import ENV_KINDS, EnvConfig, SearchEnvConfig, env_of_its_kind
from raypipe.config.method import (
    Advantage,
    AnswerRewardConfig,
    AnyLossConfig,
    BoundaryConfig,
    ChainsConfig,
    ExpansionConfig,
    LearnedRewardConfig,
    LossConfig,
    Matching,
    OutcomeConfig,
    RandomExpansionConfig,
    RewardConfig,
    SearchRewardConfig,
    TestsRewardConfig,
    ThompsonConfig,
    WarmStartConfig,
)
from raypipe.config.mix import OWN_SECTIONS, WARM_START_SOURCE, MemberConfig, MixEnvConfig
from raypipe.config.plugin import PluginConfig, PluginFile
from raypipe.config.roles import (
    ClusterConfig,
    FlowConfig,
    GeneratorConfig,
    JudgesConfig,
    LearnerConfig,
    LlmJudgeConfig,
    ModelConfig,
)
from raypipe.config.sandbox import SandboxConfig
from raypipe.config.search import Bm25Config, DenseConfig, IndexConfig, RetrieverConfig, ToolsConfig
from raypipe.config.section import Section
from raypipe.config.selection import AllConfig, BeliefsConfig, SelectionConfig
from raypipe.config.tools import ToolConfig

LEARNER_PLUGINS = ("advantage", "loss")  # They belong to the whole run, and not to a task of a mix.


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
    timeout_s: PositiveFloat = 3600  # the longest that one role waits for another


class TrackingConfig(Section):
    uri: str | None = None  # if null, `MLFLOW_TRACKING_URI`, or else SQLite in `$RAYPIPE_HOME`
    experiment: str = Field("raypipe", min_length=1)  # the experiment that the run is listed in
    traces: NonNegativeInt = 1  # episodes of each step that become MLflow traces
    # where `train` [also sends its metrics](runs.md#mirrors); each needs the extra of that name
    mirrors: list[Literal["wandb", "tensorboard"]] = []


class ScoreSettings(Section):
    """The settings of `raypipe score`, which needs no whole recipe."""

    matching: Matching = "unicode"  # as in a recipe
    reward: AnswerRewardConfig = AnswerRewardConfig()  # `reward.metric=math` adds the metric `math`
    llm_judge: LlmJudgeConfig | None = None  # as in a recipe
    tracking: TrackingConfig = TrackingConfig()  # as in a recipe


class GradeSettings(Section):
    """The settings of `raypipe code grade`, which needs no whole recipe."""

    sandbox: SandboxConfig = SandboxConfig()  # as in a recipe


@dataclasses.dataclass
class _Origin:
    """The text of the shipped files that a recipe was read from. Equal recipes may differ in it."""

    texts: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)


class Recipe(Section):
    """All of a run's settings. The comment on each field of a section is its meaning in docs/keys.md."""

    run: RunConfig = RunConfig()  # the run's length, directory and checkpoints
    model: ModelConfig  # the policy
    data: DataConfig  # the problems and the corpus
    env: SerializeAsAny[EnvConfig] = SearchEnvConfig()  # what the agent is asked, and what it can do
    # which problems are sampled and trained
    selection: SelectionConfig = Field(AllConfig(), discriminator="kind")
    # how a problem's trees are grown
    expansion: ExpansionConfig = Field(RandomExpansionConfig(), discriminator="kind")
    reward: RewardConfig = Field(AnswerRewardConfig(), discriminator="kind")  # how a path is scored
    # how answers are compared; `published` is the papers' scorer. See docs/methods.md#matching-answers
    matching: Matching = "unicode"
    boundary: BoundaryConfig | None = None  # BAPO's reward for "I don't know"
    # whether a reward is standardised in its tree, in its group, or both and summed; or else a plug-in
    advantage: Advantage | PluginConfig = "tree+group"
    # whether a reward's distance from the mean is divided by the deviation; Dr. GRPO's is not
    scale_advantage: bool = True
    generator: GeneratorConfig = GeneratorConfig()  # the actors that sample
    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")  # where the agent's searches go
    sandbox: SandboxConfig = SandboxConfig()  # where the agent's programs run
    tools: ToolsConfig = ToolsConfig()  # the actors that search, run programs and call tools
    judges: JudgesConfig = JudgesConfig()  # the actors that score groups
    llm_judge: LlmJudgeConfig | None = None  # a model that says whether an answer is right
    flow: FlowConfig = FlowConfig()  # the queue between the generators and the learner
    learner: LearnerConfig = LearnerConfig()  # training with AdamW, under DeepSpeed
    loss: AnyLossConfig = Field(LossConfig(), discriminator="kind")  # the policy loss, and its other terms
    warm_start: WarmStartConfig | None = None  # supervised training on demonstrations, before step 0
    eval: EvalConfig = EvalConfig()  # evaluation on held-out problems
    tracking: TrackingConfig = TrackingConfig()  # what goes to MLflow, and to any mirrors
    cluster: ClusterConfig = ClusterConfig()  # limits on GPUs, and on waiting for nodes

    _origin: _Origin = PrivateAttr(default_factory=_Origin)

    @property
    def shipped_texts(self) -> dict[str, str]:
        """Return the text of each shipped file that `load_recipe` read, for a run to keep."""
        return self._origin.texts

    @property
    def members(self) -> dict[str, Self]:
        """Return an ordinary recipe for each task of a mix, by name. Any other recipe has none."""
        return {name: self.model_copy(update=self._sections_of(each)) for name, each in self._mixed.items()}

    @property
    def weights(self) -> dict[str, float]:
        """Return the weight of each task of a mix."""
        return {name: member.weight for name, member in self._mixed.items()}

    @property
    def _mixed(self) -> dict[str, MemberConfig]:
        return self.env.tasks if isinstance(self.env, MixEnvConfig) else {}

    def _sections_of(self, member: MemberConfig) -> dict[str, Any]:
        source = member.warm_start and member.warm_start.model_dump(include=WARM_START_SOURCE)
        return {section: getattr(member, section) for section in OWN_SECTIONS} | {
            "expansion": member.expansion or self.expansion,
            "warm_start": source and self.warm_start and self.warm_start.model_copy(update=source),
        }

    @property
    def env_tools(self) -> list[ToolConfig]:
        """Return `env.tools`, which is empty for a task without function calling."""
        return getattr(self.env, "tools", [])

    @property
    def searches(self) -> bool:
        """Return whether the agent's environment calls the retriever."""
        return "retriever" in self.env.uses or any(tool.kind == "search" for tool in self.env_tools)

    @property
    def index(self) -> IndexConfig | None:
        """Return the settings of the index that the run itself serves, if its agent searches one."""
        return self.retriever if self.searches and isinstance(self.retriever, IndexConfig) else None

    def plugins(self, trains: bool = True) -> dict[str, PluginFile]:
        """Return the plug-ins in use, by their keys. Without `trains`, only those that run an episode."""
        used = ["env", "retriever"] if self.searches else ["env"]
        if trains:
            used += ["expansion", "reward", *LEARNER_PLUGINS]
        found = {name: section for name, section in self if name in used}
        found |= {f"env.tools.{index}": tool for index, tool in enumerate(self.env_tools)}
        for name, member in self.members.items():
            own = {key: each for key, each in member.plugins(trains).items() if key not in LEARNER_PLUGINS}
            found |= {f"env.tasks.{name}.{key}": each for key, each in own.items()}
        return {key: each for key, each in found.items() if isinstance(each, PluginFile) and each.file}

    @property
    def is_judged(self) -> bool:
        return isinstance(self.reward, SearchRewardConfig) and self.reward.metric == "judged"

    @property
    def is_maths(self) -> bool:
        return isinstance(self.reward, SearchRewardConfig) and self.reward.metric == "math"

    @property
    def has_own_reward(self) -> bool:
        """Return whether the reward is the user's own: a plug-in's, or an environment's."""
        if members := self.members:
            return any(member.has_own_reward for member in members.values())
        return not isinstance(self.reward, SearchRewardConfig | TestsRewardConfig | LearnedRewardConfig)

    @field_validator("env", mode="before")
    @classmethod
    def _env_is_of_its_kind(cls, value: Any) -> EnvConfig:
        return env_of_its_kind(value, kinds_of(cls.model_fields["env"]))  # type: ignore[arg-type]

    @field_validator("advantage", mode="before")
    @classmethod
    def _advantage_is_a_name_or_a_plugin(cls, value: Any) -> Any:
        """Choose between the two here, so that an error is about the one that was meant."""
        if isinstance(value, dict | PluginConfig):
            return PluginConfig.model_validate(value)
        if value not in get_args(Advantage):
            raise ValueError(f"give one of {', '.join(get_args(Advantage))}, or {{kind: plugin, file: FILE}}")
        return value

    @model_validator(mode="after")
    def _has_sources(self) -> Self:
        if self._mixed:
            return self
        if not self.data.has_problems:
            raise ValueError("set data.train and data.corpus, or data.world for the sample world")
        if self.warm_start and not (self.warm_start.file or self.warm_start.demonstrations):
            raise ValueError("set warm_start.file, or warm_start.demonstrations to derive that many")
        return self

    @model_validator(mode="after")
    def _mix_is_whole(self) -> Self:
        if not self._mixed:
            return self
        changed = self.model_dump(include={*OWN_SECTIONS, "warm_start"} - {"env"}, exclude_defaults=True)
        keys = {f"{section}.{key}" for section, values in changed.items() for key in values or ()}
        keys |= {
            f"{section}.kind" for section in changed.keys() & {"reward", "retriever"} if not changed[section]
        }
        shared = {f"warm_start.{key}" for key in WarmStartConfig.model_fields.keys() - WARM_START_SOURCE}
        if misplaced := sorted(keys - shared - {"data.epochs"}):
            raise ValueError(
                f"in a mix, each task has its own {misplaced[0]}: set env.tasks.NAME.{misplaced[0]}, "
                "or add task=NAME to use one task alone"
            )
        is_warmed = any(member.warm_start for member in self._mixed.values())
        if is_warmed and "warm_start" not in self.model_fields_set:
            raise ValueError("a task has a warm start: add `warm_start: {}` outside env.tasks to turn it on")
        if self.warm_start and not is_warmed:
            raise ValueError("warm_start has no demonstrations: set env.tasks.NAME.warm_start.file")
        for name, member in self.members.items():
            try:
                self.model_validate(dict(member))
            except ValidationError as error:
                cause = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"env.tasks.{name}: {cause}") from None
        return self

    @model_validator(mode="after")
    def _parts_suit_the_environment(self) -> Self:
        optional = {
            "boundary": self.boundary,
            "llm_judge": self.llm_judge,
            "data.world": self.data.world,
            "data.corpus": self.data.corpus,
            "data.functions": self.data.functions,
            "data.seeds": self.data.seeds,
            "expansion.kind=thompson": isinstance(self.expansion, ThompsonConfig),
            "warm_start": self.warm_start and not self.warm_start.file,  # Any task can read transcripts.
            "warm_start.abstentions": self.warm_start and self.warm_start.abstentions,
        }
        unsuited = [key for key, is_set in optional.items() if is_set and key not in self.env.uses]
        fix = "(set it to null) unless warm_start.file is set"
        unsuited = [f"{key} {fix}" if key == "warm_start" else key for key in unsuited]
        if self.reward.kind not in self.env.rewards:
            unsuited.insert(0, f"reward.kind={self.reward.kind} (set it to {self.env.rewards[0]})")
        if unsuited:
            raise ValueError(f"env.kind is {self.env.kind}, which does not go with {', '.join(unsuited)}")
        return self

    @model_validator(mode="after")
    def _forks_are_allowed(self) -> Self:
        rounds = getattr(self.expansion, "rounds", isinstance(self.expansion, OutcomeConfig))
        if rounds and not getattr(self.env, "replay", True):
            raise ValueError(
                f"expansion.kind={self.expansion.kind} forks the agent, which runs its tools again. If that "
                "is safe, set env.replay=true, and otherwise expansion.kind=chains"
            )
        return self

    @model_validator(mode="after")
    def _spread_sandbox_has_a_size(self) -> Self:
        runs_programs = "sandbox" in self.env.uses or any(tool.kind == "python" for tool in self.env_tools)
        if self.tools.spread and runs_programs and self.sandbox.cpus and not self.sandbox.concurrency:
            raise ValueError("tools.spread needs sandbox.concurrency: each tool asks for that many CPUs")
        return self

    @model_validator(mode="after")
    def _choices_by_outcome_are_possible(self) -> Self:
        if self.boundary and not isinstance(self.selection, AllConfig):
            raise ValueError(
                f"selection.kind={self.selection.kind} would skip the unsolved problems, from which boundary "
                "teaches the agent to abstain"
            )
        if self.boundary and isinstance(self.expansion, OutcomeConfig):
            raise ValueError(
                "boundary judges from a whole group whether a problem is unsolved, and "
                "expansion.kind=outcome stops a group early"
            )
        has_pilot = isinstance(self.selection, BeliefsConfig) and self.selection.pilot
        if has_pilot and isinstance(self.expansion, OutcomeConfig):
            raise ValueError("expansion.kind=outcome begins with a pilot of its own: set selection.pilot=0")
        if has_pilot and self.advantage == "tree":
            raise ValueError("a pilot's chains have no advantage with advantage=tree: set selection.pilot=0")
        if isinstance(self.expansion, OutcomeConfig) and self.advantage == "tree":
            raise ValueError("expansion.kind=outcome compares paths of several trees: set advantage=group")
        if isinstance(self.expansion, OutcomeConfig) and self.run.deterministic:
            raise ValueError(
                "run.deterministic does not go with expansion.kind=outcome, which learns where to fork from "
                "the groups in the order in which they finish"
            )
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
        if isinstance(self.advantage, PluginConfig) and not self.scale_advantage:
            raise ValueError("scale_advantage applies to the built-in advantages, and not to a plug-in's")
        if isinstance(self.expansion, PluginConfig | OutcomeConfig) or isinstance(
            self.advantage, PluginConfig
        ):
            return self
        if isinstance(self.expansion, ChainsConfig):
            trees, leaves = self.expansion.chains, 1
        elif isinstance(self.expansion, ThompsonConfig):
            trees, leaves = 1, self.expansion.children
        else:
            trees, leaves = self.expansion.trees, self.expansion.kept_leaves
        if leaves == 1 and (trees == 1 or self.advantage == "tree"):
            raise ValueError("every advantage would be 0: the expansion leaves no two paths to compare")
        return self


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Return a run's or an export's recipe values, with what it had in effect for keys that came later."""
    retriever = values.get("retriever")
    if isinstance(retriever, dict) and retriever.get("kind") in ("bm25", "dense"):
        values = values | {"retriever": {"version": 1} | retriever}
    return {"matching": "published", "scale_advantage": True, "selection": {"kind": "all"}} | values


def family_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that `env.kind` implies: a reward, seeds if no files, and an agent's chains."""
    env, data = values.get("env"), values.get("data", {})
    if isinstance(env, dict) and env.get("kind") == "mix":
        return {"data": {}}  # Its tasks have their own.
    if not (family := ENV_KINDS.get(str(env.get("kind"))) if isinstance(env, dict) else None):
        return {}
    reward = values.get("reward")
    # A `metric`, as inherited from `quickstart`, means the default kind. The error then says what to set.
    has_metric = isinstance(reward, dict) and "metric" in reward
    defaults: dict[str, Any] = {} if has_metric else {"reward": {"kind": family.rewards[0]}}
    if "data.seeds" in family.uses and isinstance(data, dict) and not data.get("train"):
        defaults["data"] = {"seeds": {}}
    if "replay" in family.model_fields and not (env.get("replay") or values.get("expansion")):  # type: ignore[union-attr]
        defaults["expansion"] = {"kind": "chains"}
    return defaults


def kinds_of(field: FieldInfo | None) -> dict[str, type[Section]]:
    """Return the classes that a section's `kind` chooses among. It is empty for any other field."""
    if field and field.annotation is EnvConfig:
        return {**ENV_KINDS, "mix": MixEnvConfig}  # A mix is no family: it reads no file of its own.
    classes = get_args(field.annotation) if field and field.discriminator else ()
    return {each.model_fields["kind"].default: each for each in classes}
