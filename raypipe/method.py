"""The one place where a recipe's choices become a method."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raypipe.config.method import (
    ChainsConfig,
    CodeEnvConfig,
    EnvConfig,
    ExpansionConfig,
    LearnedRewardConfig,
    RewardConfig,
    SearchEnvConfig,
    TestsRewardConfig,
    ThompsonConfig,
)
from raypipe.config.plugin import PluginConfig
from raypipe.config.recipe import Recipe
from raypipe.envs.base import Environment
from raypipe.envs.code import CodeEnv
from raypipe.envs.search import SearchEnv
from raypipe.expansion.base import Expansion
from raypipe.expansion.random_branches import RandomBranches
from raypipe.expansion.thompson import Thompson
from raypipe.judging.base import Judge
from raypipe.plugins.adapters import PluginEnv, PluginExpansion, PluginReward
from raypipe.rewards.answers import AnswerReward
from raypipe.rewards.base import Reward
from raypipe.rewards.code import Estimate, LearnedReward, TestsReward

if TYPE_CHECKING:
    from raypipe.text import Codec


@dataclass(frozen=True)
class Scorers:
    """The served models that a reward may ask."""

    judge: Judge | None = None
    estimate: Estimate | None = None


def make_env(config: EnvConfig, codec: "Codec", tool: Any) -> Environment:
    """`tool` searches or grades, as the environment needs."""
    if isinstance(config, SearchEnvConfig):
        return SearchEnv(config, codec, tool)
    return CodeEnv(config, codec, tool) if isinstance(config, CodeEnvConfig) else PluginEnv(config, codec)


def make_expansion(config: ExpansionConfig) -> Expansion:
    if isinstance(config, PluginConfig):
        return PluginExpansion(config)
    if isinstance(config, ThompsonConfig):
        return Thompson(config)
    if isinstance(config, ChainsConfig):
        return RandomBranches(trees=config.chains)
    return RandomBranches(config.trees, config.branches, config.rounds, config.keep)


def make_reward(config: RewardConfig, scorers: Scorers, model: str) -> Reward:
    if isinstance(config, PluginConfig):
        from raypipe.text import Codec  # Slow to import, and no built-in reward reads tokens.

        return PluginReward(config, Codec(model))
    if isinstance(config, TestsRewardConfig):
        return TestsReward(config.codebleu)
    if isinstance(config, LearnedRewardConfig):
        return LearnedReward(scorers.estimate)
    return AnswerReward(config, scorers.judge)


def method_name(recipe: Recipe) -> str:
    expansion = recipe.expansion
    if isinstance(expansion, PluginConfig):
        return "plug-in"
    if isinstance(expansion, ThompsonConfig):
        return "TGPR" if expansion.selection == "thompson" else f"TGPR ({expansion.selection})"
    branches = not isinstance(expansion, ChainsConfig) and expansion.rounds > 0
    return ("Tree-" if branches else "") + ("BAPO" if recipe.boundary else "GRPO")
