"""Score predictions: `raypipe score`, or `python -m jobs.score`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from jobs.command import AsJson, exit_status, files_and_overrides, new_app, print_result
from raypipe.util.errors import InputError

app = new_app()


@app.command()
def score(
    arguments: Annotated[
        list[str],
        typer.Argument(
            help="Predictions files, then any matching, reward.metric, llm_judge or tracking settings.",
            metavar="PREDICTIONS... [KEY=VALUE]...",
        ),
    ],
    mlflow: Annotated[bool, typer.Option(help="Log the metrics to MLflow.")] = True,
    as_json: AsJson = False,
) -> None:
    """Report the metrics of predictions files: ours, plain ones or BAPO's."""
    with exit_status():
        from raypipe.config.loading import make_settings
        from raypipe.config.recipe import ScoreSettings

        files, overrides = files_and_overrides(arguments)
        settings = make_settings(ScoreSettings, {}, overrides)
        if not files:
            raise InputError("Name a predictions file.")

        from raypipe.commands.score import score_files
        from raypipe.evaluation.report import report_in_words
        from raypipe.tasks.families import all_metrics

        with redirect_stdout(sys.stderr):  # A local judge's engine prints.
            report = score_files(files, settings, mlflow)
        print_result(report, report_in_words(report, all_metrics()), as_json)


if __name__ == "__main__":
    app()
