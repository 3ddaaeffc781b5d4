"""The learning rate of each step."""

import math

from raypipe.config.roles import LearnerConfig


def learning_rate(config: LearnerConfig, step: int, steps: int) -> float:
    """Steps count from 1, and none of them has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.schedule]
