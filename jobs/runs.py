"""List runs: `raypipe runs`, or `python -m jobs.runs`."""

from typing import Annotated

import typer

from jobs.command import AsJson, exit_status, new_app, print_result, printable

app = new_app()


@app.command()
def runs(
    folder: Annotated[
        str | None, typer.Argument(help="A path or URI that holds run directories. By default, runs/.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder, with each one's status, steps, headline metric and age."""
    with exit_status():
        from raypipe.commands.runs import format_runs, list_runs

        found = list_runs(folder)
        print_result({"runs": [vars(run) for run in found]}, printable(format_runs(found)), as_json)


if __name__ == "__main__":
    app()
