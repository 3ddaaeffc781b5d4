"""Rows of JSON, JSON Lines and Parquet files, each with the place to name in an error."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.errors import InputError
from raypipe.secrets import redact
from raypipe.storage import open_bytes, open_text


class Number(str):
    """As it was written, so that the answer 1.50 is not 1.5."""


# NaN is how pandas writes a missing value.
_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


@dataclass(frozen=True)
class Record:
    place: str
    fields: dict[str, Any]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")

    def first(self, *keys: str) -> Any:
        values = (self.fields.get(key) for key in keys)
        return next((value for value in values if value is not None and value == value), None)  # Not NaN.

    def optional_text(self, key: str, default: str) -> str:
        value = self.first(key)
        return default if value is None else _clean(value)

    def source(self, *keys: str) -> str:
        """Text whose white space matters, with Unix line ends. Empty if there is none."""
        value = self.first(*keys)
        if not isinstance(value, str | None):
            raise self.error(f"`{keys[0]}` must be one text.")
        return whole_characters(value or "").replace("\r\n", "\n")

    def text(self, *keys: str) -> str:
        texts = self.texts(*keys)
        if len(texts) != 1:
            raise self.error(f"`{keys[0]}` must be one text, not a list.")
        return texts[0]

    def texts(self, *keys: str) -> list[str]:
        """The text, or list of texts, under the first of `keys` that the row has. Blank ones do not count."""
        value = self.first(*keys)
        values = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
        if any(isinstance(item, dict | list) for item in values):
            raise self.error(
                f"`{keys[0]}` must hold text. For SQuAD or HotpotQA, run `raypipe data prepare`."
            )
        if texts := [clean for item in values if (clean := _clean(item))]:
            return texts
        hint = " For SQuAD, run `raypipe data prepare`." if "data" in self.fields else ""
        raise self.error(
            f"`{'` or `'.join(keys)}` is missing or empty (found: {', '.join(self.fields)}).{hint}"
        )


def _clean(value: Any) -> str:
    return whole_characters(str(value).strip())


def whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer accepts."""
    return text.encode(errors="replace").decode()


def read_records(location: str) -> Iterator[Record]:
    """Tells the format from the content. Keys are lower-cased."""
    with open_bytes(location) as file:
        is_parquet = file.read(4) == b"PAR1"
    count, shown = 0, redact(location)
    for place, row in _parquet_rows(location) if is_parquet else _json_rows(location):
        if not isinstance(row, dict):
            raise InputError(f"{location}, {place}: a row must be a JSON object.")
        count += 1
        yield Record(f"{shown}, {place}", {key.strip().lower(): value for key, value in row.items()})
    if count == 0:
        raise InputError(f"{location} is empty.")


def to_json_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _parquet_rows(location: str) -> Iterator[tuple[str, Any]]:
    try:
        with open_bytes(location) as file:
            rows = (row for batch in pq.ParquetFile(file).iter_batches() for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{location} is a damaged Parquet file: {error}") from None


def _json_rows(location: str) -> Iterator[tuple[str, Any]]:
    with open_text(location) as text:
        lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
        number, first = next(lines, (0, ""))
        if not first:
            return
        if first.lstrip()[0] not in "[{":
            raise InputError(
                f"{location}, line {number}: not JSON, JSON Lines or Parquet. Convert it to one."
            )
        if first.lstrip().startswith("{") and first.rstrip().endswith("}"):
            for place, line in itertools.chain([(number, first)], lines):
                yield f"line {place}", _parse(line.rstrip(), location, place)
            return
        document = _parse(first + text.read(), location, number)
    rows = document if isinstance(document, list) else [document]
    yield from ((f"item {place}", row) for place, row in enumerate(rows, 1))


def _parse(text: str, location: str, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{location}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(f"{location}, line {first_line}: the JSON is nested too deeply.") from None
