"""The keys that make a method: its expansion, reward, loss and warm start."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raypipe.config.plugin import PluginConfig
from raypipe.config.section import Device, Section, Share

Advantage = Literal["tree+group", "tree", "group"]
Average = Literal["token", "path", "constant"]
AnswerMetric = Literal["em", "f1", "judged", "math"]
Matching = Literal["unicode", "published"]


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

    @property
    def kept_leaves(self) -> int:
        """Return the number of each tree's leaves that are scored and trained."""
        return self.keep or 1 + self.rounds * self.branches

    @model_validator(mode="after")
    def _has_enough_leaves(self) -> Self:
        leaves = 1 + self.rounds * self.branches
        if self.keep is not None and self.keep > leaves:
            raise ValueError(
                f"keep is {self.keep}, but a tree has only 1 + rounds * branches = {leaves} leaves"
            )
        return self


class OutcomeConfig(Section):
    # forks until a path succeeds; see docs/methods.md#forks-by-outcome
    kind: Literal["outcome"] = "outcome"
    success: float = 1.0  # the lowest reward that counts as a success
    paths: int = Field(2, ge=2)  # the most paths that a group samples at once
    # no new round starts once a group has generated this many times the tokens of its first chain
    budget: PositiveFloat = 6
    # the most rounds of forks from the only success of a group of four or more paths
    refinements: NonNegativeInt = 0


class ThompsonConfig(Section):
    kind: Literal["thompson"] = "thompson"  # TGPR's search over programs; see docs/methods.md#tgpr
    children: int = Field(8, ge=2)  # programs sampled in one expansion
    budget: PositiveInt = 20  # the most expansions for a problem
    depth: PositiveInt = 5  # the most expansions from the start to any program
    confidence: NonNegativeFloat = 2  # how far a program's quality sways its draw (C)
    # how the next to expand is chosen; `uniform` and `greedy` are controls
    selection: Literal["thompson", "uniform", "greedy"] = "thompson"


ExpansionConfig = ChainsConfig | RandomExpansionConfig | OutcomeConfig | ThompsonConfig | PluginConfig


class AnswerRewardConfig(Section):
    kind: Literal["answer"] = "answer"  # 0 to 1, for the answer and its form; see docs/methods.md#reward
    metric: AnswerMetric = "em"  # exact match, word F1, the verdict of `llm_judge`, or equality in maths


class CorrectnessRewardConfig(Section):
    kind: Literal["correctness"] = "correctness"  # BAPO's: the metric, or -1 for a malformed path
    metric: AnswerMetric = "f1"  # exact match, word F1, the verdict of `llm_judge`, or equality in maths


class TestsRewardConfig(Section):
    kind: Literal["tests"] = "tests"  # for code: the share of tests passed, mixed with CodeBLEU
    codebleu: float = Field(0.5, ge=0, le=1)  # CodeBLEU's weight; the tests have the rest


class LearnedRewardConfig(Section):
    kind: Literal["learned"] = "learned"  # for code: a model's score; see docs/code.md#the-reward-model
    model: str = Field(min_length=1)  # a folder that `raypipe code fit-reward` made
    min_pearson: float = Field(0.85, ge=-1, le=1)  # a model whose held-out correlation is lower is refused
    device: Device = "auto"  # `auto` follows `model.device`


class SumRewardConfig(Section):
    kind: Literal["sum"] = "sum"  # for a stateful environment: the sum of the rewards that its steps give


SearchRewardConfig = AnswerRewardConfig | CorrectnessRewardConfig
RewardConfig = SearchRewardConfig | TestsRewardConfig | LearnedRewardConfig | SumRewardConfig | PluginConfig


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


class _SharedLossKeys(Section):
    # the ratio's denominator: the learner's probability at the start of the step, or the sampler's
    ratio_against: Literal["learner", "sampler"] = "learner"
    # whether the weight that corrects for the sampler is each token's own, or their product over the path
    importance_level: Literal["token", "sequence"] = "token"
    importance_cap: PositiveFloat = 2.0  # the cap on the weight that corrects for the sampler
    # `[low, high]`, around 1: a token or path whose weight is outside it gets a weight of 0
    importance_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    kl: NonNegativeFloat = 0.0  # the weight of the KL term, against the model at step 0
    entropy: NonNegativeFloat = 0.0  # the weight of the entropy bonus
    # the mean over all tokens, of each path's mean, or of each path's sum over `average_length`
    average: Average = "token"
    # with `average: constant`, Dr. GRPO's divisor: usually the most tokens that a path can write
    average_length: PositiveInt | None = None

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.importance_band and not self.importance_band[0] < 1 < self.importance_band[1]:
            raise ValueError("importance_band must be [low, high] with low < 1 < high")
        if self.average == "constant" and self.average_length is None:
            raise ValueError(
                "average=constant needs average_length, such as the most tokens that a path can write"
            )
        if self.average != "constant" and self.average_length is not None:
            raise ValueError("average_length is used only with average=constant, so set it to null")
        changed = [key for key in self.model_dump(exclude_defaults=True) if key.startswith("importance_")]
        if self.ratio_against == "sampler" and changed:
            raise ValueError(
                f"with ratio_against=sampler the ratio itself corrects for the sampler, so {changed[0]} "
                "would have no effect"
            )
        return self


class LossConfig(_SharedLossKeys):
    """See docs/methods.md#loss for the formulas."""

    kind: Literal["ppo"] = "ppo"  # each token's ratio is clipped, as in PPO and GRPO
    clip_low: Share = 0.2  # the policy ratio is clipped at 1 minus this
    clip_high: NonNegativeFloat = 0.2  # the policy ratio is clipped at 1 plus this
    dual_clip: float = Field(3.0, gt=1)  # the most that the ratio counts for when the advantage is negative


class GspoConfig(_SharedLossKeys):
    kind: Literal["gspo"] = "gspo"  # a path has one ratio, the geometric mean of its tokens' ratios
    clip_low: Share = 3e-4  # the path's ratio is clipped at 1 minus this
    clip_high: NonNegativeFloat = 4e-4  # the path's ratio is clipped at 1 plus this
    average: Average = "path"  # as for the other kinds, but GSPO's paper averages by path


class CispoConfig(_SharedLossKeys):
    kind: Literal["cispo"] = "cispo"  # the clipped ratio is only a weight, so every token keeps a gradient
    clip_low: float = Field(1.0, ge=0, le=1)  # the weight is at least 1 minus this
    clip_high: NonNegativeFloat = 4.0  # the weight is at most 1 plus this


class PluginLossConfig(PluginConfig, _SharedLossKeys):
    pass


AnyLossConfig = LossConfig | GspoConfig | CispoConfig | PluginLossConfig


class WarmStartConfig(Section):
    """See docs/methods.md#warm-start for how demonstrations are derived."""

    file: str | None = None  # a file of chat transcripts, or of search demonstrations
    demonstrations: PositiveInt | None = None  # without a file, how many to derive from the training problems
    abstentions: NonNegativeInt = 0  # how many of those derived end in "I don't know"
    epochs: PositiveInt = 2  # passes over the demonstrations
    batch_size: PositiveInt = 4  # demonstrations in an update
    lr: PositiveFloat = 1e-4  # the learning rate of these updates
    balanced: bool = False  # whether every batch gets the same mix of episodes with few turns and with many

    @model_validator(mode="after")
    def _has_enough_demonstrations(self) -> Self:
        if self.file is None and self.abstentions > (self.demonstrations or 0):
            raise ValueError("abstentions are among the demonstrations, so there cannot be more of them")
        return self
