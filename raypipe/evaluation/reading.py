"""Reads a predictions file: our own, a plain one, or the output of BAPO's scripts."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from raypipe.config.method import Matching
from raypipe.data.columns import PREDICTION
from raypipe.data.golds import gold_answers
from raypipe.data.matching import match
from raypipe.data.records import Record, read_records, whole_characters
from raypipe.data.rows import Number
from raypipe.evaluation.metrics import ANSWER_METRICS, COSTS, REWARD, WELL_FORMED, Metric
from raypipe.evaluation.predictions import Prediction
from raypipe.util.errors import InputError
from raypipe.util.latex import plain_text

_SHARES, _COUNTS = ("judged", "well_formed"), ("tool_calls", "generated_tokens")
_BUILT_IN = {metric.name for metric in (*ANSWER_METRICS, REWARD, WELL_FORMED, *COSTS)}
_USERS_TURN = re.compile(r"(?:<\|im_start\|>user|user<\|end_header_id\|>)\s*(.*?)<\|", re.DOTALL)


def read_predictions(
    location: str, dataset: str, metrics: Sequence[Metric], matching: Matching = "unicode"
) -> list[Prediction]:
    """Read a predictions file, and compute exact match, F1 and IDK afresh.

    `dataset` is for rows that name none. A `scores` column is read only if `metrics` has all of its keys.
    """
    return [
        prediction_from(record, dataset, row, metrics, matching)
        for row, record in enumerate(read_records(location))
    ]


def prediction_from(
    record: Record, dataset: str, row: int, metrics: Sequence[Metric], matching: Matching = "unicode"
) -> Prediction:
    """Return the prediction in one row. See `read_predictions`."""
    answer, scores = _answer(record), _scores(record, metrics)
    # In our own files, `em` is null if there are no gold answers to match.
    needs_golds = scores is None and not (
        "transcript" in record.fields and record.fields.get("em", 0) is None
    )
    is_matched = needs_golds or record.first("em") is not None
    golds = []
    if needs_golds or record.first("golden_answers"):
        golds = gold_answers(record, matching if is_matched else "published")  # A program is kept whole.
    # pandas writes 1969 as 1969.0 if its column has a missing value.
    if isinstance(record.first(*PREDICTION), Number | float):
        answer = next((gold for gold in golds if _plain_number(gold) == _plain_number(answer)), answer)
    question = record.optional_text("question", "")
    known: dict[str, Any] = {name: _number(record, name) for name in (*_SHARES, *_COUNTS)}
    known |= {name: _cause(record, name) for name in ("error", "unscored", "reward_error")}
    known |= _rewards(record)
    if isinstance(searches := record.first("searches"), list):
        known["searches"] = [whole_characters(str(query)) for query in searches]
    if "full_output" in record.fields:  # The output of BAPO's scripts.
        prompt = record.optional_text("prompt", "")
        question = question or [prompt, *_USERS_TURN.findall(prompt)][-1].strip()
        answer = answer and plain_text(answer)
        known["tool_calls"] = record.optional_text("full_output", "").count("</result>")
    known |= match(answer, golds, matching) if is_matched else dict.fromkeys(("em", "f1", "idk"))
    # The judge is never asked about an exact match, so such a row's `judged` holds only under its own rule.
    if known["judged"] and known["em"] == 0 and record.optional_text("em", "") in ("1", "1.0"):
        known |= {"judged": None, "unscored": "its `judged` is from an exact match under another `matching`"}
    dataset, name = record.optional_text("dataset", dataset), record.optional_text("id", str(row))
    return Prediction(dataset, name, question, golds, answer, scores=scores, **known)


def _scores(record: Record, metrics: Sequence[Metric]) -> dict[str, float] | None:
    """Return a row's `scores`, or None if it has none or they include a metric that no task declares."""
    if not isinstance(scores := record.first("scores"), dict):
        return None
    # A mix declares a task's metrics as `TASK/NAME`, and its rows hold them as `NAME`.
    declared = {name: each.minimum for each in metrics for name in (each.name, each.name.partition("/")[2])}
    minima = {name: least for name, least in declared.items() if name and name not in _BUILT_IN}
    if not scores.keys() <= minima.keys():
        return None
    numbers = {name: _number(Record(record.place, scores), name, least) for name, least in minima.items()}
    return {name: number for name, number in numbers.items() if number is not None}


def _rewards(record: Record) -> dict[str, Any]:
    """Return a row's `math`, `reward`, `reward_parts` and `mix_weight`. Skip any that hold something else."""
    found: dict[str, Any] = {}
    for name in ("math", "reward", "mix_weight"):
        with suppress(InputError):
            found[name] = _number(record, name, -math.inf)
    if isinstance(parts := record.first("reward_parts"), dict):
        with suppress(InputError):
            found["reward_parts"] = {name: _number(Record("", parts), name, -math.inf) for name in parts}
    return found


def _cause(record: Record, name: str) -> str | None:
    """Return the text of an `error` or `unscored` column, or None if it is empty or false."""
    text = record.optional_text(name, "")
    return None if text.lower() in ("", "false", "0", "0.0") else text


def _plain_number(text: str | None) -> str:
    return (text or "").removesuffix(".0")


def _answer(record: Record) -> str | None:
    if not (record.fields.keys() & set(PREDICTION) or _cause(record, "error")):
        raise record.error(f"`prediction` is missing (found: {', '.join(record.fields)}).")
    answer = record.first(*PREDICTION)
    if isinstance(answer, list | dict):
        raise record.error("`prediction` must be one text, or null if there was no answer.")
    return None if answer is None else whole_characters(str(answer).strip())


def _number(record: Record, name: str, minimum: float = 0) -> float | None:
    """Return a column as a finite number of at least `minimum`, or None if it is missing."""
    if (value := record.first(name)) is None:
        return None
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or number < minimum or (number > 1 and name in _SHARES):
        bounds = (
            " from 0 to 1" if name in _SHARES else f" from {minimum:g} up" if math.isfinite(minimum) else ""
        )
        raise record.error(f"`{name}` must be a number{bounds}.")
    return number
