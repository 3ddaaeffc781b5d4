"""The one place where a recipe's choices become a method."""

from dataclasses import dataclass

from raypipe.config.recipe import (
    ChainsConfig,
    ExpansionConfig,
    LearnedRewardConfig,
    Recipe,
    RewardConfig,
    TestsRewardConfig,
    ThompsonConfig,
)
from raypipe.expansion.base import Expansion
from raypipe.expansion.random_branches import RandomBranches
from raypipe.expansion.thompson import Thompson
from raypipe.judging.base import Judge
from raypipe.rewards.answers import AnswerReward
from raypipe.rewards.base import Reward
from raypipe.rewards.code import Estimate, LearnedReward, TestsReward


@dataclass(frozen=True)
class Scorers:
    """The served models that a reward may ask."""

    judge: Judge | None = None
    estimate: Estimate | None = None


def make_expansion(config: ExpansionConfig) -> Expansion:
    if isinstance(config, ThompsonConfig):
        return Thompson(config)
    if isinstance(config, ChainsConfig):
        return RandomBranches(trees=config.chains)
    return RandomBranches(config.trees, config.branches, config.rounds, config.keep)


def make_reward(config: RewardConfig, scorers: Scorers) -> Reward:
    if isinstance(config, TestsRewardConfig):
        return TestsReward(config.codebleu)
    if isinstance(config, LearnedRewardConfig):
        return LearnedReward(scorers.estimate)
    return AnswerReward(config, scorers.judge)


def method_name(recipe: Recipe) -> str:
    expansion = recipe.expansion
    if isinstance(expansion, ThompsonConfig):
        return "TGPR" if expansion.selection == "thompson" else f"TGPR ({expansion.selection})"
    branches = not isinstance(expansion, ChainsConfig) and expansion.rounds > 0
    return ("Tree-" if branches else "") + ("BAPO" if recipe.boundary else "GRPO")
