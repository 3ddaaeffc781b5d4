"""Shows a run's progress: a live line on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, RenderableColumn, TextColumn
from rich.spinner import Spinner

from raypipe.evaluation.metrics import COSTS, Metric, relevant
from raypipe.reporting.heartbeat import Heartbeat

_RECENT_STEPS = 20


def bottleneck(metrics: Mapping[str, float]) -> str:
    """Return the stage that limited a step, or several steps whose times have been summed.

    That is on the learner's side, unless it waited for much of the step, and for longer than the generators
    did. Evaluation runs beside sampling, so it is to blame only while it kept the generators from sampling.
    """
    step, wait, learn = (metrics[f"time/{name}_s"] for name in ("step", "wait", "learn"))
    if wait < max(0.25 * step, metrics.get("time/held_back_s", 0)):
        return "learning" if learn >= step - wait - learn else "publishing"
    if min(metrics["time/evaluating_s"], metrics.get("time/blocked_s", 0)) > 0.5 * wait:
        return "evaluation"
    return max(("generation", "tools", "judging"), key=lambda stage: metrics[f"time/{stage}_s"])


@contextmanager
def counting(what: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar on standard error, and yield a function that advances it by one."""
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(what, total=total)
        yield lambda: progress.advance(task)


class Display:
    """A run's progress bar and messages. Use it as a context manager."""

    def __init__(self, stream: IO[str], steps: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_live = self._console.is_interactive
        self._steps = steps
        self._status = self._activity = "Starting"
        self._detail = ""
        self.heartbeat = Heartbeat(self.note, self._activity, clock)
        self._step_ends: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._progress = Progress(
            RenderableColumn(Spinner("dots", style="progress.spinner")),  # It turns on once the bar is full.
            BarColumn(bar_width=12),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._progress.add_task("", total=steps)

    def __enter__(self) -> Self:
        if self._is_live:
            self._progress.start()
        else:
            self.heartbeat.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._progress.stop()
        else:
            self.heartbeat.stop()

    def note(self, text: str) -> None:
        """Print a permanent line."""
        self.heartbeat.heard()
        self._console.print(text)

    def status(self, text: str) -> None:
        """Show the current activity: beside the live bar, or else on a line of its own."""
        self._status = self._activity = text
        self._refresh()
        if not self._is_live:
            self.note(text)

    def progress(self, text: str) -> None:
        """Show how far a long piece of work has got, or with "" that it is over. A log gets few of these."""
        self._detail = text
        self._refresh()
        if text and not self._is_live and self.heartbeat.silence() >= 0.5:
            self.note(text)

    def _refresh(self) -> None:
        self.heartbeat.activity = self._detail or self._activity
        self._progress.update(self._task, description=f"{self._status}  {self._detail}".rstrip())

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Show a finished training step, with its reward, the time left and the bottleneck."""
        ends = self._step_ends
        ends.append(time.monotonic())
        if len(ends) > 1:
            pace = (ends[-1] - ends[0]) / (len(ends) - 1)
        else:  # The first step also waits for the evaluation of step 0.
            pace = max(metrics["time/step_s"] - metrics["time/evaluating_s"], metrics["time/learn_s"])
        left = timedelta(seconds=round(pace * (self._steps - step)))
        text = f"reward {metrics['reward/mean']:.2f}  {left} left  bottleneck: {bottleneck(metrics)}"
        self._progress.update(self._task, completed=step)
        self.status(text if self._is_live else f"step {step}/{self._steps}  {text}")
        self._activity = f"Working on step {step + 1}" if step < self._steps else "Finishing"
        self._refresh()

    def advance(self, done: int, text: str) -> None:
        """Move the bar to `done`, and show `text` as the status."""
        self._progress.update(self._task, completed=done)
        self.status(text if self._is_live else f"{done}/{self._steps}  {text}")

    def evaluation(
        self, split: str, step: int, values: Mapping[str, float], metrics: Sequence[Metric]
    ) -> None:
        """Print an evaluation's value for each of the task's metrics, except the costs."""
        shown = "  ".join(
            f"{each.label} {values[each.name]:.{each.decimals}f}"
            for each in relevant(metrics, [values])
            if each not in COSTS
        )
        failed = f", {values['failed']} more failed" if values["failed"] else ""
        unscored = f", {values['unscored']} with no verdict" if values["unscored"] else ""
        unscored += f", {values['unrewarded']} whose reward failed" if "unrewarded" in values else ""
        self.note(f"{split} at step {step}: {shown}  ({values['n']} questions{unscored}{failed})")
