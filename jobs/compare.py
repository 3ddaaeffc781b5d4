"""Compare runs: `raypipe compare`, or `python -m jobs.compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from jobs.command import AsJson, exit_status, new_app, print_result, say
from raypipe.util.errors import InputError

app = new_app()


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(help="Run or evaluation directories. The first is the baseline.")
    ],
    split: Annotated[
        Literal["test", "validation"] | None, typer.Option(help="By default test, if every run has it.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="For the verdict and curves. By default your reward, or accuracy.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the curves in this .png, .svg or .pdf file.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The page to write. By default, comparison.html.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set runs side by side, grouped over their seeds, with paired intervals."""
    with exit_status():
        from raypipe.commands.compare.comparison import compare_stored, metrics_of, open_runs
        from raypipe.commands.compare.page import comparison_page
        from raypipe.commands.compare.views import comparison_in_words, plot_curves
        from raypipe.evaluation.metrics import ACCURACY, REWARD
        from raypipe.reporting.viewing.html import write_page

        if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError("--plot must end in .png, .svg or .pdf.")
        stored = open_runs(runs)
        metrics = metrics_of(stored)
        choices = {each.name: each for each in (ACCURACY, *metrics)}
        if metric is not None and metric not in choices:
            raise InputError(f"For these runs, --metric must be one of {', '.join(choices)}.")
        comparison = compare_stored(stored, split)
        if metric is None:
            is_rewarded = all(REWARD.name in group["figures"] for group in comparison["groups"])
            metric = (REWARD if is_rewarded and metrics[0] == REWARD else ACCURACY).name
        charted = choices[metric]
        if not any(metric in group["figures"] for group in comparison["groups"]):
            raise InputError(f"These runs have no metric {metric}. Choose another --metric.")
        if plot:
            try:
                plot.write_bytes(plot_curves(comparison, charted, plot.suffix[1:].lower()))
            except OSError as error:
                raise InputError(f"Cannot write {plot}: {error.strerror}.") from None
        text = comparison_in_words(comparison, metrics, charted)
        path = (out or Path("comparison.html")).absolute()
        try:
            write_page(comparison_page(comparison, stored, charted), path)
        except InputError as error:
            if out:
                raise
            say(f"No page was written. {error}")
            print_result(comparison | {"path": None}, text, as_json)
        else:
            print_result(comparison | {"path": str(path)}, f"{text}\n\nWrote {path}", as_json)


if __name__ == "__main__":
    app()
