"""95% percentile bootstrap intervals, from resampling the questions with replacement."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raypipe.evaluation.metrics import Numbers, Tally
from raypipe.evaluation.predictions import Prediction

_DRAWS, _DRAWS_PER_CHUNK = 4000, 100
MAX_RESAMPLED = 20_000

# By metric: its value on the actual questions at index 0, followed by its value on each resample.
Draws = dict[str, Numbers]


@dataclass(frozen=True)
class Estimate:
    """A metric's value, and the ends of its 95% interval."""

    mean: float
    low: float
    high: float


def draw(
    runs: Sequence[Sequence[Prediction]], rng: np.random.Generator, max_size: int = MAX_RESAMPLED
) -> list[Draws]:
    """Return each run's metrics on the same resamples of the questions.

    The runs must answer the same questions, in the same order. More than `max_size` questions are dealt
    at random into that many blocks, and the blocks are resampled. A mean varies as much, at a bounded cost.
    """
    size = min(len(runs[0]), max_size)
    blocks = rng.permutation(len(runs[0])) % size if size < len(runs[0]) else None
    tallies = [Tally(run, blocks) for run in runs]
    parts = [[tally.means(np.ones((1, size)))] for tally in tallies]
    for _ in range(_DRAWS // _DRAWS_PER_CHUNK):
        counts = rng.multinomial(size, np.full(size, 1 / size), _DRAWS_PER_CHUNK).astype(np.float64)
        for tally, so_far in zip(tallies, parts, strict=True):
            so_far.append(tally.means(counts))
    return [{name: np.concatenate([part[name] for part in run]) for name in run[0]} for run in parts]


def average(parts: Sequence[Draws]) -> Draws:
    """Return the unweighted mean of the parts: each counts the same, whatever its size."""
    return {name: np.mean([part[name] for part in parts], axis=0) for name in _shared_metrics(parts)}


def over_seeds(runs: Sequence[Draws], rng: np.random.Generator) -> Draws:
    """Return the mean over the runs. Each resample of the questions also resamples the runs."""
    count = len(runs)
    weights = np.vstack([np.ones(count), rng.multinomial(count, np.full(count, 1 / count), _DRAWS)]).T / count
    return {
        name: (np.array([run[name] for run in runs]) * weights).sum(axis=0) for name in _shared_metrics(runs)
    }


def difference(before: Draws, after: Draws) -> Draws:
    return {name: after[name] - before[name] for name in _shared_metrics([before, after])}


def estimates(draws: Mapping[str, Numbers]) -> dict[str, Estimate]:
    """Return each metric's value and 95% interval."""
    return {
        name: Estimate(float(values[0]), *map(float, np.nanpercentile(values[1:], [2.5, 97.5])))
        for name, values in draws.items()
    }


def intervals_of(predictions: Sequence[Prediction]) -> dict[str, list[float]]:
    """Return each metric's 95% interval, as [low, high]."""
    (draws,) = draw([predictions], np.random.default_rng(0))
    return {name: [each.low, each.high] for name, each in estimates(draws).items()}


def by_question(run: Sequence[Prediction]) -> dict[object, Prediction | None]:
    """Return a run's result for each question, or None if it has none, under keys that all runs share."""
    repeats: dict[object, int] = defaultdict(int)
    results: dict[object, Prediction | None] = {}
    for each in run:
        asked = (each.question, frozenset(each.golden_answers))
        repeats[asked] += 1
        results[asked, repeats[asked]] = each if each.error is None and each.unscored is None else None
    return results


def on_shared_questions(runs: Iterable[Sequence[Prediction]]) -> list[list[Prediction]]:
    """Return each run's predictions for the questions that every run has a result for, in the same order.

    A question whose reward failed in one run has a reward in none, but keeps its other scores.
    """
    keyed = [by_question(run) for run in runs]
    shared: list[list[Prediction]] = [[] for _ in keyed]
    for key in keyed[0]:
        row = [each for results in keyed if (each := results.get(key))]
        if len(row) == len(keyed):
            is_unrewarded = any(each.reward_error for each in row)
            for own, each in zip(shared, row, strict=True):
                own.append(replace(each, reward=None, reward_parts=None) if is_unrewarded else each)
    return shared


def paired_gains(before: Sequence[Prediction], after: Sequence[Prediction]) -> dict[str, Estimate]:
    """Return each metric's change on the shared questions, or nothing if there are fewer than two."""
    runs = on_shared_questions([before, after])
    return estimates(difference(*draw(runs, np.random.default_rng(0)))) if len(runs[0]) > 1 else {}


def _shared_metrics(parts: Sequence[Draws]) -> list[str]:
    return [name for name in parts[0] if all(name in part for part in parts)]
