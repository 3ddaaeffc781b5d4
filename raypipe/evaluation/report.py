"""The metrics of one set of predictions, by dataset and on average, with intervals."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from raypipe.evaluation.bootstrap import MAX_RESAMPLED, Draws, average, draw, estimates
from raypipe.evaluation.metrics import Metric, by_dataset, mix_weights, summarize
from raypipe.evaluation.predictions import Prediction
from raypipe.evaluation.tables import lay_out_table

MIN_BLOCKS = 1000  # With this many, an interval's width is off by about 2%.


def make_report(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Return the metrics, with their intervals, as JSON values.

    At the top level every question weighs the same. Under `average`, every dataset does.
    """
    causes = Counter(each.error or each.unscored or each.reward_error for each in predictions)
    del causes[None]
    rng, datasets = np.random.default_rng(0), by_dataset(predictions)
    draws = {
        name: draw([rows], rng, max(MIN_BLOCKS, MAX_RESAMPLED * len(rows) // len(predictions)))[0]
        for name, rows in datasets.items()
    }
    pooled = draw([predictions], rng)[0] if len(draws) > 1 else next(iter(draws.values()))
    return {
        **summarize(predictions),
        **_with_intervals(pooled),
        "datasets": {name: summarize(rows) | _with_intervals(draws[name]) for name, rows in datasets.items()},
        "causes": dict(causes.most_common(5)),
        "average": _with_intervals(average(list(draws.values()))),
        **({"weights": weights} if (weights := mix_weights(predictions)) else {}),
    }


def report_in_words(report: dict[str, Any], metrics: Sequence[Metric]) -> str:
    """Return a report as a text table, with a column for each dataset."""
    columns = list(report["datasets"].items())
    if len(columns) > 1:
        columns.append(("mix", report) if "weights" in report else ("average", report["average"]))
    rows = [["", *(name for name, _ in columns)], ["questions", *(str(c.get("n", "")) for _, c in columns)]]
    for metric in metrics:
        if (name := metric.name) in report:
            cells = (metric.format(c[name], *c["intervals"][name]) if name in c else "-" for _, c in columns)
            rows.append([metric.label, *cells])
    lines = [lay_out_table(rows), "", "In brackets: 95% intervals, over the questions."]
    if report["failed"]:
        lines.append(f"{report['failed']} more questions failed, and are in no figure.")
    if report["unscored"]:
        lines.append(f"{report['unscored']} got no verdict, and are in no judged figure.")
    if "unrewarded" in report:
        lines.append(f"{report['unrewarded']} got no reward, and are left out of its mean.")
    lines += [lay_out_table([[f"  {count}: {cause}"]]) for cause, count in report["causes"].items()]
    return "\n".join(lines)


def _with_intervals(draws: Draws) -> dict[str, Any]:
    found = estimates(draws)
    intervals = {name: [each.low, each.high] for name, each in found.items()}
    return {**{name: each.mean for name, each in found.items()}, "intervals": intervals}
