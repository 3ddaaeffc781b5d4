"""Question files and corpus files, read and written."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from raypipe.data.problem import Dataset, Evidence, Passage, Problem
from raypipe.data.records import Record, read_records, to_json_lines, whole_characters
from raypipe.storage import Folder

_ANSWER_KEYS = ("golden_answers", "answers", "answer")


def read_problems(location: str, dataset: str) -> list[Problem]:
    return [problem_from(record, dataset, row) for row, record in enumerate(read_records(location))]


def problem_from(record: Record, dataset: str, row: int) -> Problem:
    return Problem(
        dataset=dataset,
        id=record.optional_text("id", str(row)),
        question=record.text("question"),
        answers=tuple(gold_answers(record)),
        evidence=tuple(Evidence(**item) for item in _objects(record, "evidence", "title", "text")),
        prompt=_prompt(record),
    )


def gold_answers(record: Record) -> list[str]:
    """verl's layout, which BAPO trains on, keeps them under reward_model.ground_truth."""
    nested = record.first("reward_model")
    if record.first(*_ANSWER_KEYS) is None and isinstance(nested, dict):
        truth = nested.get("ground_truth")
        truth = truth.get("target") if isinstance(truth, dict) else truth
        return Record(record.place, {"reward_model.ground_truth": truth}).texts("reward_model.ground_truth")
    return [answer for text in record.texts(*_ANSWER_KEYS) for answer in _unlisted(text)]


def _unlisted(text: str) -> list[str]:
    """A list of answers that has been through a table's cell is one text, such as ['a', 'b']."""
    if not re.fullmatch(r"""\[\s*["'].*["'],?\s*\]""", text, re.DOTALL):
        return [text]
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # NumPy prints no commas, and Python would join the texts.
            items = read(re.sub(r"""(?<=["'])\s+(?=["'])""", ", ", text))
            return [clean for item in items if (clean := whole_characters(str(item).strip()))] or [text]
    return [text]


def _prompt(record: Record) -> tuple[dict[str, str], ...]:
    prompt = record.first("prompt")
    if isinstance(prompt, str):
        return ({"role": "user", "content": whole_characters(prompt)},) if prompt.strip() else ()
    return tuple(_objects(record, "prompt", "role", "content"))


def _objects(record: Record, key: str, *names: str) -> list[dict[str, str]]:
    items = record.first(key) or []
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and all(isinstance(item.get(name), str) for name in names) for item in items
    ):
        raise record.error(f"`{key}` must be a list of objects, each with `{'` and `'.join(names)}`.")
    return [{name: whole_characters(item[name]) for name in names} for item in items]


def read_corpus(location: str) -> Iterator[Passage]:
    """Rows of `title` and `text`, or of `contents` whose first line is the title."""
    for row, record in enumerate(read_records(location)):
        text = record.text("text", "contents")
        title = record.optional_text("title", "")
        if record.first("text") is None and "\n" in text:
            first_line, _, rest = text.partition("\n")
            if not title or title == first_line.strip().strip('"'):
                title, text = first_line, rest
        yield Passage(record.optional_text("id", str(row)), title.strip(), text)


def write_dataset(dataset: Dataset, folder: Folder) -> None:
    for split, problems in dataset.splits.items():
        folder.write(f"{split}.jsonl", to_json_lines(problem.record() for problem in problems))
    folder.write("corpus.jsonl", to_json_lines(vars(passage) for passage in dataset.corpus))
