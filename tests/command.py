"""Runs a command in this process."""

import json

from typer.testing import CliRunner

from jobs.cli import app


def result_of(*arguments):
    outcome = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert outcome.exit_code == 0, outcome.stderr
    return json.loads(outcome.stdout)


def refusal_of(*arguments):
    outcome = CliRunner().invoke(app, [*map(str, arguments)])
    assert (outcome.exit_code, "Traceback" in outcome.stderr) == (2, False), outcome.stderr
    return outcome.stderr
