"""The one place where a recipe's choice of expansion and reward becomes an object."""

from raypipe.config.recipe import AnswerRewardConfig, ChainsConfig, ExpansionConfig
from raypipe.expansion.base import Expansion
from raypipe.expansion.random_branches import RandomBranches
from raypipe.rewards.answers import AnswerReward
from raypipe.rewards.base import Reward


def make_expansion(config: ExpansionConfig) -> Expansion:
    if isinstance(config, ChainsConfig):
        return RandomBranches(trees=config.chains)
    return RandomBranches(config.trees, config.branches, config.rounds, config.keep)


def make_reward(config: AnswerRewardConfig) -> Reward:
    return AnswerReward(config.metric)
