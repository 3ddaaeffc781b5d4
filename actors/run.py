"""A whole job: check the inputs, start Ray, do the work, and record how it ended."""

import traceback
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NoReturn

from actors.cluster import connect, is_local, prepare_environment
from actors.failures import explained_cause
from actors.interruption import Interruption
from raypipe.config.recipe import Recipe
from raypipe.errors import InputError, RunError
from raypipe.runs.chatter import chatter_to_log
from raypipe.runs.display import Display
from raypipe.runs.inputs import Inputs, load_inputs
from raypipe.runs.record import RunRecord
from raypipe.runs.tracking import Tracker
from raypipe.secrets import redact

if TYPE_CHECKING:  # Ray is imported only once the inputs have been checked.
    from actors.roles import Roles

Work = Callable[["Roles", Display], Awaitable[None]]


def run_recipe(recipe: Recipe) -> dict[str, Any]:
    """Returns the run's summary."""
    prepare_environment()
    inputs = load_inputs(recipe, is_local())
    tracker = Tracker(recipe.tracking)
    inputs.create_directory()
    record = RunRecord(inputs, tracker, "train")

    async def train(roles: "Roles", display: Display) -> None:
        from actors.pipeline import Pipeline

        data = recipe.data
        if data.world and not data.train and (data.corpus or data.validation or data.test):
            display.note("data.train is not set, so your files are mixed with those of the sample world.")
        await Pipeline(inputs, roles, record, display).run()

    supervise(train, inputs, record, recipe.run.steps)
    return record.summary


def supervise(work: Work, inputs: Inputs, record: RunRecord, total: int) -> None:
    with (
        Interruption() as interruption,
        chatter_to_log(inputs.directory.folder) as terminal,
        Display(terminal, total) as display,
    ):
        try:
            finished = _on_ray(work, inputs, record, display, interruption)
        except (KeyboardInterrupt, SystemExit):  # A second signal, or a SIGTERM that Ray's handler took.
            finished = False
        except Exception as error:
            print(redact(traceback.format_exc()))
            finished = False
            if not interruption.is_requested:  # Ctrl-C also reaches daemons that are just starting.
                _fail(record, error)
        record.close("finished" if finished else "interrupted")
    if not finished:
        raise KeyboardInterrupt


def _on_ray(
    work: Work, inputs: Inputs, record: RunRecord, display: Display, interruption: Interruption
) -> bool:
    display.note(f"Run directory: {record.summary['dir']}")
    display.status("Starting Ray")
    with connect() as dashboard:
        interruption.listen()  # Ray's core has put in a handler of its own.
        from actors.roles import Roles

        if dashboard:
            display.note(f"Ray dashboard: {dashboard} (`ray get-auth-token` prints its token)")
        roles = Roles(inputs, record.summary["ray_name"], display, owns_cluster=dashboard is not None)
        return not interruption.is_requested and roles.run(lambda: work(roles, display), interruption)


def _fail(record: RunRecord, error: Exception) -> NoReturn:
    cause = explained_cause(error)
    record.close("failed", str(cause or f"{type(error).__name__}: {error}"))
    if cause is None:
        raise error
    raise (InputError if isinstance(cause, InputError) else RunError)(str(cause)) from error
