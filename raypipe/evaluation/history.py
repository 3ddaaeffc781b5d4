"""An evaluation as a run's summary lists it, and what changed between the first and the last."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from raypipe.evaluation.bootstrap import (
    MAX_RESAMPLED,
    Estimate,
    difference,
    draw,
    estimates,
    intervals_of,
    on_shared_questions,
)
from raypipe.evaluation.metrics import Metric, by_dataset, mix_weights, relevant, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.evaluation.report import MIN_BLOCKS

Entry = Mapping[str, Any]

_LEFT_OUT = {"failed": "failed", "unscored": "got no verdict", "unrewarded": "got no reward"}


@dataclass(frozen=True)
class Change:
    """A metric at two evaluations of the same questions."""

    metric: Metric
    before: float
    after: float
    gain: Estimate | None = None

    @property
    def has_fallen(self) -> bool:
        """Return whether the whole interval of the gain is below zero."""
        return self.gain is not None and self.gain.high < 0

    def ends(self, arrow: str = "→") -> str:
        return f" {arrow} ".join(f"{end:.{self.metric.decimals}f}" for end in (self.before, self.after))

    def verdict(self) -> str:
        """Return whether the change is clear, with its size and interval, or "" if it has no interval."""
        if (gain := self.gain) is None:
            return ""
        word = "improved" if gain.low > 0 else "got worse" if self.has_fallen else "no clear change"
        return f"{word}: {gain.mean:+.3f} (95% interval {gain.low:+.3f} to {gain.high:+.3f})"


@dataclass(frozen=True)
class Changes:
    """The changes in the headline metrics, on `n` questions."""

    n: int
    of_metrics: list[Change]


def history_entry(
    step: int,
    predictions: Sequence[Prediction],
    first: Sequence[Prediction] | None,
    metrics: Sequence[Metric],
) -> dict[str, Any]:
    """Return an evaluation's metrics and intervals, and its headline metrics' gains over any `first` one."""
    entry: dict[str, Any] = {"step": step, **summarize(predictions), "intervals": intervals_of(predictions)}
    if _has_datasets(predictions):
        entry["datasets"] = {name: summarize(rows) for name, rows in by_dataset(predictions).items()}
    return entry | (paired_with(first, predictions, metrics) if first else {})


def paired_with(
    first: Sequence[Prediction], last: Sequence[Prediction], metrics: Sequence[Metric]
) -> dict[str, Any]:
    """Return an entry's keys that set it against the first evaluation, on the questions that both scored.

    They are `NAME_gain` for each headline metric, and `paired`, which also has both ends and each dataset.
    """
    pairs = list(zip(*on_shared_questions([first, last]), strict=True))
    if not pairs:
        return {"paired": {"n": 0, "metrics": {}}}
    paired = _paired(pairs, metrics, MAX_RESAMPLED)
    if _has_datasets(last):
        datasets = {name: [pair for pair in pairs if pair[1].dataset == name] for name in by_dataset(last)}
        paired["datasets"] = {
            name: _paired(own, metrics, max(MIN_BLOCKS, MAX_RESAMPLED * len(own) // len(pairs)))
            for name, own in datasets.items()
            if own
        }
    gains = {f"{name}_gain": each["gain"] for name, each in paired["metrics"].items() if each["gain"]}
    return gains | {"paired": paired}


def reported_split(test: Sequence[Entry], validation: Sequence[Entry]) -> str:
    """Return the split to report on: test, unless it has under two evaluations and validation has more."""
    return "validation" if len(test) < min(2, len(validation)) else "test"


def changes(first: Entry, last: Entry, metrics: Sequence[Metric]) -> tuple[Changes, dict[str, Changes]]:
    """Return what changed between two entries: over all the questions, and in each of several datasets."""
    headlines = [each for each in relevant(metrics, [first, last]) if each.is_headline]

    def read(paired: Entry) -> Changes:
        found = ((each, paired["metrics"].get(each.name)) for each in headlines)
        return Changes(
            paired["n"],
            [Change(m, v["before"], v["after"], v["gain"] and Estimate(**v["gain"])) for m, v in found if v],
        )

    paired = last.get("paired") or _unpaired(first, last)
    return read(paired), {name: read(each) for name, each in paired.get("datasets", {}).items()}


def left_out_warning(first: Entry, last: Entry) -> str | None:
    """Return a warning if some questions have no result at one of the two evaluations."""
    ends = [first] if first is last else [first, last]
    faults = [
        f"At step {end['step']}, {end[key]:,} of {end['n'] + end.get('failed', 0):,} questions {what}."
        for end in ends
        for key, what in _LEFT_OUT.items()
        if end.get(key)
    ]
    if not faults:
        return None
    if first is last:
        effect = "They are left out of the scores, and are not counted as wrong."
    elif "paired" not in last:
        effect = "The two ends are therefore on different questions."
    else:
        effect = "Both ends leave those questions out, and the rest may be easier."
    effects = [effect] if any(end.get("failed") or end.get("unscored") for end in ends) else []
    if "paired" in last and first is not last:
        lost = [name for name in last.get("datasets", {}) if name not in last["paired"].get("datasets", {})]
        effects += [f"That leaves no question of {', '.join(lost)}."] if lost else []
    if any(end.get("unrewarded") for end in ends):
        effects.append(
            "A question with no reward is left out of the mean reward, but keeps its other scores."
        )
    return " ".join(faults + effects)


def _has_datasets(predictions: Sequence[Prediction]) -> bool:
    """Return whether there are datasets to tell apart. A mix already has metrics for each of its tasks."""
    return len(by_dataset(predictions)) > max(1, len(mix_weights(predictions)))


def _paired(
    pairs: Sequence[tuple[Prediction, Prediction]], metrics: Sequence[Metric], max_size: int
) -> dict[str, Any]:
    before, after = draw(list(zip(*pairs, strict=True)), np.random.default_rng(0), max_size)
    gains = estimates(difference(before, after))
    found = {
        name: {
            "before": float(before[name][0]),
            "after": float(after[name][0]),
            "gain": asdict(gains[name]) if len(pairs) > 1 else None,
        }
        for metric in metrics
        if metric.is_headline and (name := metric.name) in gains
    }
    return {"n": len(pairs), "metrics": found}


def _unpaired(first: Entry, last: Entry) -> dict[str, Any]:
    """Return what stands for `paired` in an entry that lacks it: each end on its own questions."""
    ends = {
        name: {"before": first[name], "after": last[name], "gain": last.get(f"{name}_gain")}
        for name in first.keys() & last.keys()
    }
    shared = [name for name in last.get("datasets", {}) if name in first.get("datasets", {})]
    datasets = {name: _unpaired(first["datasets"][name], last["datasets"][name]) for name in shared}
    return {"n": last["n"], "metrics": ends, "datasets": datasets}
