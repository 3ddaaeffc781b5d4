"""Finds the datasets on which a comparison comes out the other way than on all its questions together."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from raypipe.evaluation.bootstrap import Draws, Estimate, difference, draw, estimates, over_seeds
from raypipe.evaluation.metrics import Metric, by_dataset
from raypipe.evaluation.predictions import Prediction

Seeds = Sequence[Sequence[Prediction]]  # Each run's predictions, for the same questions in the same order.


def reversals(
    groups: Mapping[str, Seeds], means: Sequence[Draws], metrics: Sequence[Metric]
) -> Iterator[str]:
    """Yield a warning for each dataset on which the group that is behind overall is clearly ahead.

    `means` has each group's metrics on all the questions, in the order of `groups`.
    """
    (first, firsts), *others = groups.items()
    questions = firsts[0]
    if len(datasets := by_dataset(questions)) < 2:
        return
    for (name, seeds), mean in zip(others, means[1:], strict=True):
        overall = estimates(difference(means[0], mean))
        headlines = [each for each in metrics if each.is_headline and each.name in overall]
        for dataset in datasets:
            rows = [row for row, each in enumerate(questions) if each.dataset == dataset]
            gains = _gains(firsts, seeds, rows) if len(rows) > 1 else {}
            for metric in (each for each in headlines if each.name in gains):
                gain, pooled = gains[metric.name], overall[metric.name].mean
                if (gain.low > 0 and pooled <= 0) or (gain.high < 0 and pooled >= 0):
                    ahead, behind = (name, first) if gain.mean > 0 else (first, name)
                    yield (
                        f"On {dataset}, unlike on all the questions together, {ahead} is better than "
                        f"{behind}: its {metric.label} is higher by {abs(gain.mean):.{metric.decimals}f}."
                    )
                    break


def _gains(before: Seeds, after: Seeds, rows: Sequence[int]) -> dict[str, Estimate]:
    rng = np.random.default_rng(0)
    draws = draw([[run[row] for row in rows] for run in (*before, *after)], rng)
    means = over_seeds(draws[: len(before)], rng), over_seeds(draws[len(before) :], rng)
    return estimates(difference(*means))
