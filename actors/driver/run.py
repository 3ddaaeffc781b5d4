"""A whole job: check the inputs, start Ray, do the work, and record how it ended."""

import sys
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from actors.runtime.cluster import connect, is_local, prepare_environment
from actors.runtime.failures import explained_cause
from actors.runtime.interruption import Interruption
from raypipe.commands import capacity
from raypipe.commands.host_memory import memory_warnings
from raypipe.config.recipe import Recipe
from raypipe.launch.earlier import EarlierRun, has_records
from raypipe.launch.inputs import Inputs, load_inputs
from raypipe.launch.layout import lay_out, this_machine
from raypipe.launch.record import RunRecord
from raypipe.launch.resuming import check_same_run, find_fork, is_done
from raypipe.reporting.display import Display
from raypipe.reporting.heartbeat import Heartbeat
from raypipe.reporting.logs import redirect_to_log
from raypipe.reporting.mirrors import make_mirrors, mirror_warnings
from raypipe.reporting.tracking import Tracker
from raypipe.store.claim import Claim, ClaimLost
from raypipe.util.errors import InputError, RunError

if TYPE_CHECKING:  # Ray is imported only once the inputs have been checked.
    from actors.driver.job import Job

Work = Callable[["Job"], Awaitable[None]]


def run_recipe(recipe: Recipe, in_process: bool = False) -> dict[str, Any]:
    """Start the run, or go on with the one in its directory, and return its summary.

    With `in_process`, the same roles all run in this process, and no Ray is started.
    """
    with Heartbeat(
        partial(print, file=sys.stderr, flush=True), "Checking the data and the model"
    ) as heartbeat:
        return _run(recipe, in_process, heartbeat)


def _run(recipe: Recipe, in_process: bool, heartbeat: Heartbeat) -> dict[str, Any]:
    prepare_environment()
    inputs = load_inputs(recipe, is_local())
    heartbeat.activity = "Opening the run directory and MLflow"
    location = inputs.directory.folder.location
    if is_new := not has_records(location):
        find_fork(recipe.run)
    mirrors = make_mirrors(recipe.tracking, inputs.directory.folder)
    tracker = Tracker(recipe.tracking, must_answer=is_new, mirrors=mirrors)
    with Claim(inputs.directory.folder) as claim:
        earlier = EarlierRun(inputs) if has_records(location) else None
        if earlier:
            check_same_run(earlier, inputs)
            if "mlflow" not in earlier.summary:  # A new MLflow run is needed, so the store must answer.
                tracker = Tracker(recipe.tracking, mirrors=mirrors)
        has_ended = earlier is not None and is_done(earlier, inputs.recipe)
        record = _open_record(inputs, tracker, earlier)
        if has_ended:
            record.fill_in()
            record.close("finished")
        else:
            heartbeat.stop()  # The display has its own.
            _train(inputs, record, claim, in_process)
    return record.summary


def _open_record(inputs: Inputs, tracker: Tracker, earlier: EarlierRun | None) -> RunRecord:
    """Write the files that follow from the recipe, which mends any that were damaged, and open the record."""
    with inputs.directory.writing():
        earlier.keep_damaged_files() if earlier else inputs.create_directory()
    record = RunRecord(inputs, tracker, "train", earlier=earlier)
    if earlier:
        # Only now, since a longer recipe beside a finished summary would pass for a run that is done.
        with inputs.directory.writing():
            inputs.create_directory()
    return record


def _train(inputs: Inputs, record: RunRecord, claim: Claim, in_process: bool) -> None:
    async def work(job: "Job") -> None:
        from actors.driver.recovery import train_with_restarts

        data = inputs.recipe.data
        if data.world and not data.train and (data.corpus or data.validation or data.test):
            job.display.note("data.train is not set, so your files are mixed with those of the sample world.")
        await train_with_restarts(job, inputs, record, claim)

    try:
        supervise(work, inputs, record, inputs.recipe.run.steps, in_process)
    except (KeyboardInterrupt, RunError) as error:
        error.add_note(f"To go on, give the same command with run.dir={record.summary['dir']}")
        raise


def supervise(work: Work, inputs: Inputs, record: RunRecord, total: int, in_process: bool) -> None:
    """Do a job's work with the display, the log and the signals set up, and record how it ended."""
    with (
        Interruption() as interruption,
        redirect_to_log(inputs.directory.folder) as terminal,
        Display(terminal, total) as display,
        mirror_warnings(display.note),
    ):
        try:
            display.note(f"Run directory: {record.summary['dir']}")
            for warning in inputs.warnings:
                display.note(f"Warning: {warning}")
            _warn_of_memory(inputs, display, in_process)
            finished = (_in_process if in_process else _on_ray)(work, inputs, record, display, interruption)
        except (KeyboardInterrupt, SystemExit):  # A second signal, or a SIGTERM that Ray's handler took.
            finished = False
        except Exception as error:
            print(traceback.format_exc())
            finished = False
            if explained_cause(error) or not interruption.is_requested:
                _fail(record, error)
            display.note("A role was lost while leaving, so the last steps may not have been saved.")
        record.close("finished" if finished else "interrupted")
    if not finished:
        raise KeyboardInterrupt


def _warn_of_memory(inputs: Inputs, display: Display, in_process: bool) -> None:
    if inputs.train and (in_process or is_local()):
        for warning in memory_warnings(lay_out(inputs.recipe, this_machine(), can_grow=False), in_process):
            display.note(f"Warning: {warning}")


def _on_ray(
    work: Work, inputs: Inputs, record: RunRecord, display: Display, interruption: Interruption
) -> bool:
    display.status("Starting Ray")
    with connect(_object_store_bytes(inputs), _preloaded(inputs)) as dashboard:
        interruption.listen()  # Ray's core has installed its own signal handler.
        from actors.driver.ray_job import RayJob

        if dashboard:
            display.note(f"Ray dashboard: {dashboard} (`ray get-auth-token` prints its token)")
        job = RayJob(inputs, record.summary["ray_name"], display, owns_cluster=dashboard is not None)
        try:
            return not interruption.is_requested and job.run(lambda: work(job), interruption)
        finally:
            display.progress("Shutting down")


def _preloaded(inputs: Inputs) -> list[str]:
    """Return the modules that a private Ray's workers share. CUDA and vLLM do not survive a fork."""
    engines = [each.engine for each in (inputs.recipe.generator, inputs.recipe.llm_judge) if each]
    if sys.platform != "linux" or this_machine()["GPU"] or "vllm" in engines:
        return []
    # Ray Train gives several ranks variables of its own, so they are not forked.
    is_forked = inputs.train and inputs.recipe.learner.workers == 1
    learning = ["deepspeed", "actors.workers.learner"] if is_forked else []
    return ["raypipe.engines.choice", *learning, "actors.driver.roles", "actors.serve.replica"]


def _object_store_bytes(inputs: Inputs) -> int | None:
    """Return the size of the object store for a private Ray, or None if Ray's default will do."""
    if not (is_local() and inputs.train):
        return None
    recipe = lay_out(inputs.recipe, this_machine(), can_grow=False).recipe
    model = capacity.size_unless_small(recipe)
    return capacity.private_store_bytes(recipe, model) if model else None


def _in_process(
    work: Work, inputs: Inputs, record: RunRecord, display: Display, interruption: Interruption
) -> bool:
    from actors.driver.in_process_job import InProcessJob

    job = InProcessJob(inputs, record.summary["ray_name"], display)
    return job.run(lambda: work(job), interruption)


def _fail(record: RunRecord, error: Exception) -> NoReturn:
    """Record the failure, unless another process now owns the directory, and raise its cause."""
    cause = explained_cause(error)
    if isinstance(cause, ClaimLost):
        raise cause
    record.close("failed", str(cause or f"{type(error).__name__}: {error}"))
    if cause is None:
        raise error
    raise (InputError if isinstance(cause, InputError) else RunError)(str(cause)) from error
