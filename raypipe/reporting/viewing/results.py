"""What a run's evaluations show: its headline metrics, each dataset, and the answers at both ends."""

from raypipe.evaluation.history import Change, changes, left_out_warning, paired_with, reported_split
from raypipe.evaluation.metrics import relevant
from raypipe.evaluation.predictions import Prediction
from raypipe.reporting.viewing.answers import side_by_side
from raypipe.reporting.viewing.blocks import Block, headlines_block, table_block
from raypipe.store.stored import StoredRun
from raypipe.util.errors import InputError


class Results:
    """The first and last evaluations of a run that has any, on the split that is reported."""

    def __init__(self, run: StoredRun) -> None:
        self._task, self._split = run.task, reported_split(*map(run.evaluations, ("test", "validation")))
        history = run.evaluations(self._split)
        self._first, self._last = history[0], history[-1]
        self._predictions: dict[str, list[Prediction]] = {}
        try:
            steps = dict.fromkeys([self._first["step"], self._last["step"]])
            self._predictions = {f"step {step}": run.predictions(self._split, step) for step in steps}
        except InputError as error:  # They cannot be made again, and must not cost the rest of the report.
            run.warn(str(error))
        if len(self._predictions) == 2 and "paired" not in self._last:  # The first release did not store it.
            before, after = self._predictions.values()
            self._last = self._last | paired_with(before, after, self._task.metrics)
        self._headlines = [each for each in relevant(self._task.metrics, [self._last]) if each.is_headline]
        self._overall, self._datasets = changes(self._first, self._last, self._task.metrics)

    def warnings(self) -> list[str]:
        """Return what the headline hides: questions with no result, and datasets or tasks that got worse."""
        left_out = left_out_warning(self._first, self._last)
        parts = {
            name: [each for each in self._overall.of_metrics if each.metric.name.startswith(f"{name}/")]
            for name in self._task.recipe.members
        } | {name: found.of_metrics for name, found in self._datasets.items()}
        return ([left_out] if left_out else []) + [
            f"On {name}, {fallen.metric.label.removeprefix(f'{name}: ')} {fallen.verdict()}."
            for name, found in parts.items()
            if (fallen := next((each for each in found if each.has_fallen), None))
        ]

    def headlines(self) -> Block | None:
        """Return each headline metric at both ends, with its gain, or at the only evaluation."""
        first, last, split = self._first, self._last, self._split
        if first is last or not self._overall.of_metrics:
            title = f"At step {last['step']:,}, on {last['n']:,} {split} questions"
            metrics = [
                (f"{split} {each.label}", f"{last[each.name]:.{each.decimals}f}", self._interval(each.name))
                for each in self._headlines
            ]
            return headlines_block(metrics, title)
        same = "the same " if "paired" in last else ""
        steps = f"From step {first['step']:,} to step {last['step']:,}"
        metrics = [(f"{split} {c.metric.label}", c.ends(), c.verdict()) for c in self._overall.of_metrics]
        return headlines_block(metrics, f"{steps}, on {same}{self._overall.n:,} {split} questions")

    def datasets(self) -> Block | None:
        """Return a table of the headline metrics on each dataset, if there are several."""
        if self._first is self._last:
            found = {
                name: (each["n"], {m: f"{each[m.name]:.3f}" for m in self._headlines if m.name in each})
                for name, each in self._last.get("datasets", {}).items()
            }
        else:
            found = {
                name: (each.n, {change.metric: _cell(change) for change in each.of_metrics})
                for name, each in self._datasets.items()
            }
        metrics = dict.fromkeys(metric for _, cells in found.values() for metric in cells)
        rows = [[name, f"{n:,}", *(cells.get(m, "-") for m in metrics)] for name, (n, cells) in found.items()]
        return table_block("Each dataset", [["dataset", "questions", *(m.label for m in metrics)], *rows])

    def answers(self) -> Block | None:
        return side_by_side(self._predictions, self._task) if self._predictions else None

    def _interval(self, name: str) -> str:
        ends = self._last.get("intervals", {}).get(name)
        return "95% interval {:.3f} to {:.3f}".format(*ends) if ends else ""


def _cell(change: Change) -> str:
    return f"{change.ends()}\n{change.verdict()}"
