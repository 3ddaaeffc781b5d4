"""Reads a sheet of an Excel workbook as rows."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any

from raypipe.data.archives import Source
from raypipe.data.columns import HOW_TO_MAP, position_of
from raypipe.data.limits import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_ROW,
    MAX_ROW_LINES,
    MAX_WHOLE,
    MAX_WORKBOOK_RATIO,
    SMALL_WORKBOOK,
    past_limit,
    row_too_large,
    too_large_to_hold,
)
from raypipe.data.tables import Cells, Header, are_numbers, find_header, numbered_header, table_rows
from raypipe.data.values import Rows
from raypipe.util.decoding import warn_once
from raypipe.util.errors import InputError

_HEAD_ROWS = 20
_PERCENTAGE = re.compile(r"[0#](\\? )?%")  # in a number format
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # how a workbook stores a control character


def workbook_rows(source: Source, mapped: Collection[str], sheet_name: str | None) -> Rows:
    """Yield the rows of the named sheet, or else of the visible one whose header matches best."""
    tables = {}
    sheets = _sheets(source, sheet_name)
    for sheet in sheets:
        grid = _grid(sheet, source.name)
        head = list(itertools.islice(grid, _HEAD_ROWS))
        cells = [each for _, each in head]
        header = find_header(cells, mapped)
        if not header and head and are_numbers(mapped):
            header = numbered_header(max(map(len, cells)))
        if header:
            tables[sheet.title] = header, itertools.chain(head[header.start :], grid)
    if not tables:
        raise InputError(f"{source.name} has no sheet with a header that we know. {HOW_TO_MAP}")
    first = max(tables, key=lambda title: tables[title][0].score)
    header, rest = tables.pop(first)
    if tables:
        warn_once(
            f"{source.name}: the sheet {first} is read, and not {', '.join(tables)}. "
            "To choose one, write FILE#sheet=NAME."
        )
    # A note beside the table is no fault, since it cannot shift the cells as a stray comma does in a text.
    beside = [column for column in mapped if column not in header.names]
    width = max(*(at for at, name in enumerate(header.names, 1) if name), *map(position_of, beside), 0)
    header = Header(header.start, (header.names + [""] * width)[:width])
    yield from table_rows(((place, cells[:width]) for place, cells in rest), header, source.name, mapped)


def _sheets(source: Source, name: str | None) -> list[Any]:
    import openpyxl

    parts = zipfile.ZipFile(source.stream).infolist()
    size = sum(each.file_size for each in parts)
    if size > MAX_WHOLE:
        raise too_large_to_hold(source.name, "an unpacked workbook")
    if size > max(SMALL_WORKBOOK, MAX_WORKBOOK_RATIO * sum(each.compress_size for each in parts)):
        raise past_limit(source.name, f"unpacking to {MAX_WORKBOOK_RATIO} times its size", "Save it as CSV.")
    warnings.filterwarnings("ignore", module="openpyxl")  # It warns of what it could not write back.
    try:
        sheets = openpyxl.load_workbook(source.stream, read_only=True, data_only=True).worksheets
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise InputError(
            f"{source.name} is a damaged workbook, or another kind of office file ({error}). "
            "Save it as .xlsx, CSV or text."
        ) from None
    if name is None:
        return [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    if found := [sheet for sheet in sheets if sheet.title.strip().lower() == name]:
        return found
    raise InputError(
        f"{source.name} has no sheet {name} (found: {', '.join(each.title for each in sheets)})."
    )


def _grid(sheet: Any, name: str) -> Iterator[tuple[str, Cells]]:
    """Yield a sheet's rows that are not blank."""
    sheet.reset_dimensions()  # Some writers state them wrongly, and one far cell would pad every row.
    count = 0
    try:
        for number, row in enumerate(sheet.iter_rows(), 1):
            count += len(row)
            if number > MAX_ROW_LINES or len(row) > MAX_COLUMNS or count > MAX_CELLS:
                limit = f"{MAX_ROW_LINES:,} rows, {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells in a sheet"
                raise past_limit(name, limit, "Save it as CSV.")
            if any(cells := [_text(cell, name).strip() for cell in row]):
                place = f"sheet {sheet.title}, row {number}"
                if sum(map(len, cells)) > MAX_ROW:
                    raise row_too_large(f"{name}, {place}")
                yield place, cells
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise InputError(f"{name} is a damaged workbook: {error}") from None


def _text(cell: Any, name: str) -> str:
    """Return a cell's value as text. An error such as #N/A counts as empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits.
        return f"{number:%}" if _PERCENTAGE.search(cell.number_format) else f"{number:f}"
    if isinstance(value, date | time):
        warn_once(f"{name}: dates and times are read as 1969-07-20 and 20:17, however Excel shows them.")
        return str(value).removesuffix(" 00:00:00").removesuffix(":00")
    return str(value)
