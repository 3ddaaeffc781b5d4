"""Figures over predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

from raypipe.errors import RunError
from raypipe.evaluation.predictions import Prediction

_AVERAGED = ("em", "f1", "well_formed", "searches", "generated_tokens")


def summarize(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Means over the `n` questions that were put to the agent. The rest are `failed`, not wrong."""
    scored = [prediction for prediction in predictions if prediction.error is None]
    if not scored:
        raise RunError(f"All {len(predictions)} questions of an evaluation failed: {predictions[0].error}")
    means = {name: fmean(getattr(prediction, name) for prediction in scored) for name in _AVERAGED}
    return {"n": len(scored), "failed": len(predictions) - len(scored), **means}


@dataclass(frozen=True)
class Gain:
    mean: float
    low: float
    high: float


def paired_gain(before: Sequence[Prediction], after: Sequence[Prediction], metric: str) -> Gain | None:
    """The mean change on the same questions, with a 95% bootstrap interval. None with under two pairs."""
    changes = np.array(
        [
            getattr(late, metric) - getattr(early, metric)
            for early, late in zip(before, after, strict=True)
            if early.error is None and late.error is None
        ]
    )
    if len(changes) < 2:
        return None
    result = stats.bootstrap(
        (changes,), np.mean, method="percentile", batch=500, rng=np.random.default_rng(0)
    )
    low, high = result.confidence_interval
    return Gain(float(changes.mean()), float(low), float(high))
