"""A whole run: check the inputs, start Ray, train, and record how it ended."""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from actors.cluster import connect, prepare_environment
from actors.failures import explained_cause
from raypipe.config.recipe import Recipe
from raypipe.errors import InputError, RunError
from raypipe.runs.chatter import chatter_to_log
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs, load_inputs
from raypipe.runs.record import RunRecord
from raypipe.runs.tracking import Tracker
from raypipe.secrets import redact


def run_recipe(recipe: Recipe) -> dict[str, Any]:
    """Returns the run's summary."""
    prepare_environment()
    inputs = load_inputs(recipe)
    tracker = Tracker(inputs.recipe)
    inputs.create_directory()
    record = RunRecord(inputs.directory, tracker)
    with chatter_to_log(inputs.directory.folder) as terminal, Display(terminal, recipe.run.steps) as display:
        try:
            display.note(f"Run directory: {record.summary['dir']}")
            data = recipe.data
            if not data.train and (data.corpus or data.validation or data.test):
                display.note("data.train is not set, so your files are mixed with those of the sample world.")
            _train(inputs, record, display)
        except KeyboardInterrupt:
            record.close("interrupted")
            raise
        except BaseException as error:
            print(redact(traceback.format_exc()))
            cause = explained_cause(error)
            record.close("failed", str(cause or f"{type(error).__name__}: {error}"))
            if cause is None:
                raise
            raise (InputError if isinstance(cause, InputError) else RunError)(str(cause)) from error
    record.close("finished")
    return record.summary


def _train(inputs: Inputs, record: RunRecord, display: Display) -> None:
    display.status("Starting Ray")
    with (
        _signals_interrupt(),
        connect() as dashboard,
        _signals_interrupt(),
    ):  # ray.init replaces the handler.
        from actors.pipeline import Pipeline

        if dashboard:
            display.note(f"Ray dashboard: {dashboard} (`ray get-auth-token` prints its token)")
        pipeline = Pipeline(inputs, record, display)
        try:
            pipeline.run()
        finally:
            if dashboard is None:
                pipeline.remove_retriever()


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A closed terminal too, unless nohup has asked for that to be ignored.
    numbers = [signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
