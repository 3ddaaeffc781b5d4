"""The answers of several evaluations to the same questions."""

from collections.abc import Mapping, Sequence
from typing import Any

from raypipe.data.splits import at_most
from raypipe.evaluation.bootstrap import on_shared_questions
from raypipe.evaluation.predictions import Prediction
from raypipe.tasks.base import Task

_MAX_QUESTIONS = 2000  # of those whose score changed, and as many again of the rest
_SOLVED = ("pass_at_", "solved_within_")  # the scores that are above 0 once any program passes every test

Answer = dict[str, Any]


def side_by_side(columns: Mapping[str, Sequence[Prediction]], task: Task) -> dict[str, Any]:
    """Return the block that shows each column's answer to the shared questions.

    Of very many it has a sample, with every question that turned from wrong to right or back.
    """
    rows = list(zip(*on_shared_questions(columns.values()), strict=True))
    answers = [[_answer(each, task) for each in row] for row in rows]
    passes = [_filters(list(columns), each) for each in answers]
    offered = dict.fromkeys(name for each in passes for name in each)
    return {
        "kind": "answers",
        "columns": list(columns),
        "total": len(rows),
        "filters": {name: sum(each.get(name, False) for each in passes) for name in offered},
        "note": task.answers_note,
        "is_preformatted": task.has_preformatted_answers,
        "rows": [
            {
                "question": rows[row][0].question,
                "dataset": rows[row][0].dataset,
                "golds": task.describe_golds(rows[row][0].golden_answers),
                "answers": answers[row],
                "filters": [place for place, name in enumerate(offered) if passes[row].get(name)],
            }
            for row in _sample(answers)
        ],
    }


def _answer(prediction: Prediction, task: Task) -> Answer:
    label, score = task.score_of(prediction)
    is_right, verdict = _verdict(prediction)
    return {
        "text": prediction.prediction,
        "searches": prediction.searches or [],
        "metric": label,
        "score": score,
        "is_right": is_right,
        "verdict": verdict,
    }


def _verdict(prediction: Prediction) -> tuple[bool | None, str]:
    """Return whether an answer is right, and that in words. It is None if its task has only a score."""
    if rates := [value for name, value in (prediction.scores or {}).items() if name.startswith(_SOLVED)]:
        return (True, "solved by some sample or repair") if any(rates) else (False, "never solved")
    # The rule is named, since the score beside it may be a reward that disagrees.
    rules = {"the judge": prediction.judged, "its value": prediction.math, "exact match": prediction.em}
    for rule, value in rules.items():
        if value is not None:
            return bool(value), f"{'right' if value else 'wrong'} by {rule}"
    return None, ""


def _filters(columns: list[str], answers: list[Answer]) -> dict[str, bool]:
    """Return whether a question passes each filter that applies to it. Columns are set against the first."""
    first, found = answers[0], {"all questions": True}
    has_verdicts = all(each["is_right"] is not None for each in answers)
    for name, later in zip(columns[1:], answers[1:], strict=True):
        if has_verdicts:
            found[f"better in {name}: wrong to right"] = later["is_right"] > first["is_right"]
            found[f"worse in {name}: right to wrong"] = later["is_right"] < first["is_right"]
        if None not in (first["score"], later["score"]):
            found[f"higher score in {name}"] = later["score"] > first["score"]
            found[f"lower score in {name}"] = later["score"] < first["score"]
    if has_verdicts:
        found["right in none"] = not any(each["is_right"] for each in answers)
    return found


def _sample(answers: list[list[Answer]]) -> list[int]:
    """Return the rows to show, in their order."""
    turned, moved, same = list[int](), list[int](), list[int]()
    for row, each in enumerate(answers):
        verdicts, scores = ({answer[key] for answer in each} for key in ("is_right", "score"))
        (turned if len(verdicts) > 1 else moved if len(scores) > 1 else same).append(row)
    return sorted([*turned, *at_most(moved, _MAX_QUESTIONS), *at_most(same, _MAX_QUESTIONS)])
