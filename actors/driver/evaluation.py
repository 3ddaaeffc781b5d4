"""A whole evaluation of one set of weights, on the same generators and tools that training uses."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actors.driver.run import supervise
from actors.runtime.cluster import is_local, prepare_environment
from raypipe.engines.endpoint_engine import try_endpoint
from raypipe.evaluation.metrics import require_verdicts
from raypipe.evaluation.progress import Progress
from raypipe.evaluation.report import make_report
from raypipe.launch.eval_inputs import EvalInputs, EvalRequest, load_eval_inputs
from raypipe.launch.record import RunRecord
from raypipe.launch.trained import checkpoint_probe
from raypipe.protocols.engine import Probe
from raypipe.reporting.tracking import Tracker
from raypipe.store.checkpoints import Checkpoint
from raypipe.store.directory import predictions_file
from raypipe.util.concurrency import together
from raypipe.util.secrets import redact

if TYPE_CHECKING:  # Ray is imported only once the inputs have been checked.
    from ray.actor import ActorHandle

    from actors.driver.job import Job
    from actors.driver.roles import Roles
    from actors.workers.weights import WeightStore

_JUDGED_PER_PART = 512


def run_evaluation(request: EvalRequest, in_process: bool = False) -> dict[str, Any]:
    """Run or resume an evaluation, and return its report with the locations of its files."""
    prepare_environment()
    loaded = load_eval_inputs(request, is_local())
    inputs, summary = loaded.inputs, loaded.earlier.summary if loaded.earlier else {}
    questions, step = len(inputs.held_out["test"]), loaded.checkpoint.step if loaded.checkpoint else 0
    progress = Progress(inputs.directory.folder / "parts", questions)
    endpoint = inputs.recipe.model.endpoint
    has_work = progress.unanswered() or (inputs.recipe.llm_judge and progress.unjudged())
    if has_work or summary.get("status") != "finished":
        model = endpoint.model if endpoint else redact(request.model)
        about: dict[str, Any] = {"model": model, "steps": step, "evaluation": loaded.identity}
        if endpoint and progress.unanswered():
            warnings = asyncio.run(try_endpoint(endpoint))
            about["endpoint_warnings"] = sorted({*summary.get("endpoint_warnings", []), *warnings})
            inputs = replace(inputs, warnings=[*inputs.warnings, *warnings])
        tracker = Tracker(inputs.recipe.tracking)
        inputs.create_directory()
        record = RunRecord(inputs, tracker, "eval", about, loaded.earlier)
        supervise(_Evaluation(loaded, step, progress, record).run, inputs, record, questions, in_process)
        summary = record.summary
    predictions = redact((inputs.directory.folder / predictions_file("test", step)).location)
    result = summary["report"] | {"step": step, "dir": summary["dir"], "predictions": predictions}
    return result | ({"endpoint": endpoint.model} if endpoint else {})


class _Evaluation:
    """The work of an evaluation job: answer the open questions, judge them, and record the report."""

    def __init__(self, loaded: EvalInputs, step: int, progress: Progress, record: RunRecord) -> None:
        self._loaded, self._step, self._progress, self._record = loaded, step, progress, record

    async def run(self, job: "Job") -> None:
        from actors.driver.roles import Roles
        from actors.workers.weights import WeightStore
        from raypipe.util.concurrency import first_of

        if unanswered := self._progress.unanswered():
            probe = await self._probe(job)
            with Roles(job) as roles:
                store = roles.start("weights", WeightStore) if self._loaded.checkpoint else None
                await first_of(self._answer(unanswered, store, probe, roles), roles.run(store))
        await job.until_served()
        if judge := job.served.get("llm_judge"):
            rows = self._progress.unjudged()
            for start in range(0, len(rows), _JUDGED_PER_PART):
                job.display.status(f"Judging: {len(rows) - start} left")
                part = rows[start : start + _JUDGED_PER_PART]
                unjudged = [self._progress.predictions[row] for row in part]
                self._progress.add(part, await self._loaded.inputs.task.judge(judge, unjudged))
        predictions = self._progress.in_order()
        require_verdicts(predictions)
        self._record.add_evaluation("test", self._step, predictions)
        self._record.add_report(self._step, make_report(predictions))

    async def _probe(self, job: "Job") -> Probe | None:
        """Return the checkpoint's probe. Computing one loads the model, so it comes before the generators."""
        from actors.runtime.waiting import within

        if not (checkpoint := self._loaded.checkpoint):
            return None
        recipe, what = job.layout.recipe, "the checkpoint's probe"
        return await within(recipe.run.timeout_s, what, job.call(what, checkpoint_probe, recipe, checkpoint))

    async def _answer(
        self, rows: list[int], store: "ActorHandle[WeightStore] | None", probe: Probe | None, roles: "Roles"
    ) -> None:
        from actors.driver.evaluator import ask_generators

        recipe, problems = roles.layout.recipe, self._loaded.inputs.held_out["test"]
        display = roles.job.display
        if len(rows) < len(problems):
            display.note(f"Going on: {len(problems) - len(rows)} of {len(problems)} questions are answered.")
        starting: list[Any] = [roles.job.until_served()]
        if checkpoint := self._loaded.checkpoint:
            starting.append(
                roles.job.call(
                    "load the checkpoint", _publish, store, checkpoint, probe, recipe.run.timeout_s
                )
            )
        await roles.within("the weights and the tools", together(starting))
        display.advance(len(problems) - len(rows), "questions answered")
        while rows:
            size = (
                2 * (recipe.eval.concurrency or recipe.generator.max_groups) * len(await roles.pool.ready())
            )
            part, rows = rows[:size], rows[size:]
            self._progress.add(part, await ask_generators(roles, self._step, [problems[row] for row in part]))
            if recipe.model.endpoint:
                await self._record_endpoint_warnings(roles)
            display.advance(len(problems) - len(rows), "questions answered")

    async def _record_endpoint_warnings(self, roles: "Roles") -> None:
        """Show and record what the endpoint has refused since the trial message."""
        known = self._record.summary["endpoint_warnings"]
        calls = [roles.pool.actor(name).engine_warnings.remote() for name in roles.pool.state.ready]
        # A generator that has died is the pool's to replace.
        for found in await roles.within("the generators", asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(found, list):
                for warning in sorted({*found} - {*known}):
                    known.append(warning)
                    roles.job.display.note(f"Warning: {warning}")


def _publish(
    store: "ActorHandle[WeightStore]", checkpoint: Checkpoint, probe: Probe | None, seconds: float
) -> None:
    from actors.workers.weight_transfer import publish

    publish(store, checkpoint.step, checkpoint.weights(), seconds, probe)
