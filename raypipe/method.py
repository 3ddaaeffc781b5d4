"""The one place where a recipe's choices become a method."""

from raypipe.config.recipe import ChainsConfig, ExpansionConfig, Recipe, RewardConfig
from raypipe.expansion.base import Expansion
from raypipe.expansion.random_branches import RandomBranches
from raypipe.judging.base import Judge
from raypipe.rewards.answers import AnswerReward
from raypipe.rewards.base import Reward


def make_expansion(config: ExpansionConfig) -> Expansion:
    if isinstance(config, ChainsConfig):
        return RandomBranches(trees=config.chains)
    return RandomBranches(config.trees, config.branches, config.rounds, config.keep)


def make_reward(config: RewardConfig, judge: Judge | None = None) -> Reward:
    return AnswerReward(config, judge)


def method_name(recipe: Recipe) -> str:
    branches = not isinstance(recipe.expansion, ChainsConfig) and recipe.expansion.rounds > 0
    return ("Tree-" if branches else "") + ("BAPO" if recipe.boundary else "GRPO")
