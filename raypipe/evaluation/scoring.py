"""The report on predictions that were made elsewhere. It needs no Ray: a judge runs in this process."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.progress import track

from raypipe.config.recipe import LlmJudgeConfig, ScoreSettings
from raypipe.data.splits import dataset_names
from raypipe.errors import InputError, RunError
from raypipe.evaluation.metrics import require_figures
from raypipe.evaluation.predictions import Prediction, judge_all
from raypipe.evaluation.reading import read_predictions
from raypipe.evaluation.report import make_report
from raypipe.judging.service import LlmJudge, check_judge, judge_identity
from raypipe.runs.directory import public_values
from raypipe.runs.labels import Label, flat_values, metric_names
from raypipe.runs.layout import check_engine, settle_judge, this_machine
from raypipe.runs.tracking import Tracker
from raypipe.secrets import redact

_JUDGED_A_PART = 256


def score_files(files: Sequence[str], settings: ScoreSettings, is_tracked: bool) -> dict[str, Any]:
    names = dataset_names(files)
    predictions = [
        row for file, name in zip(files, names, strict=True) for row in read_predictions(file, name)
    ]
    if settings.llm_judge:
        check_judge(settings.llm_judge)
    tracker = Tracker(settings.tracking) if is_tracked else None
    if settings.llm_judge:
        predictions = asyncio.run(_judge(settings.llm_judge, predictions))
    elif any(each.judged is not None for each in predictions):
        predictions = list(map(_unscored_if_unjudged, predictions))
    try:
        require_figures(predictions)
    except RunError as error:
        raise error if settings.llm_judge else InputError(str(error)) from None
    report = make_report(predictions)
    if tracker:
        tags = {"job": "score"}
        tags |= {"inputs.judge": judge_identity(settings.llm_judge)} if settings.llm_judge else {}
        params = dict(flat_values(public_values(settings)), predictions=redact(", ".join(files)))
        tracker.start(Label(f"{', '.join(names):.100} (score)", tags, params))
        tracker.log(0, metric_names("test", report))
        tracker.attach("report.json", report)
        tracker.end("finished", None)
    return report


def _unscored_if_unjudged(each: Prediction) -> Prediction:
    lacks_verdict = each.judged is None and not (each.error or each.unscored)
    return replace(each, unscored="its line holds no verdict") if lacks_verdict else each


async def _judge(config: LlmJudgeConfig, predictions: list[Prediction]) -> list[Prediction]:
    if not config.url:
        config = settle_judge(config, "cuda" if this_machine()["GPU"] else "cpu")
        check_engine("llm_judge", config.engine)
    judge, judged = LlmJudge(config), []
    try:
        for start in track(
            range(0, len(predictions), _JUDGED_A_PART), "Judging", console=Console(stderr=True)
        ):
            judged += await judge_all(judge.verdict, predictions[start : start + _JUDGED_A_PART])
    finally:
        await judge.close()
    return judged
