"""How a task family reads its files of problems."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raypipe.data.files import problem_from
from raypipe.data.records import Record, read_records, scan_records
from raypipe.data.splits import dataset_names
from raypipe.problem import Problem
from raypipe.util.errors import InputError


class Reader(ABC):
    """Reads problems from files. A subclass needs only `kind` and `problem`."""

    kind: str  # what `raypipe data check` calls such a file

    @abstractmethod
    def problem(self, record: Record, dataset: str, row: int) -> Problem:
        """Return the problem in a row. Raise `record.error(...)` if the row is bad."""

    def read(self, location: str, dataset: str, split: str | None = None) -> list[Problem]:
        """Return a file's problems. `split` says which are wanted from a file that holds several splits."""
        return [
            replace(self.problem(record, dataset, row), row=record.columns())
            for row, record in enumerate(read_records(location))
        ]

    def recognises(self, location: str) -> bool | None:
        """Say whether a file is of this kind, or None if it cannot tell. Commands with no recipe ask this."""
        return None

    def kind_of(self, record: Record) -> str:
        """Return what a file holds, from its first row: this `kind`, `corpus` or `predictions`."""
        return self.kind

    def scan(self, location: str) -> Iterator[Record | InputError]:
        """Yield each row, or the error that it gave, for `raypipe data check`."""
        return scan_records(location)

    def notes(self, record: Record) -> list[str]:
        """Return what a user should know about how a file is read, judged from its first row."""
        return []

    def why_unfit(self, problem: Problem) -> str | None:
        """Return the reason why a problem can never be scored, if there is one."""
        return None

    def read_all(self, files: Sequence[str], split: str | None = None) -> list[Problem]:
        """Return the problems of several files, each as a dataset that is named after its file."""
        named = zip(files, dataset_names(files), strict=True)
        return [problem for file, name in named for problem in self.read(file, name, split)]


class RowReader(Reader):
    """Reads any row. One without a question gets its own JSON as that, so that rows can be told apart."""

    kind = "rows"

    def problem(self, record: Record, dataset: str, row: int) -> Problem:
        try:
            return problem_from(record, dataset, row, needs_answers=False)
        except InputError:
            columns = record.columns()
            question = json.dumps(columns, default=str)
            return Problem(dataset, record.optional_text("id", str(row)), question, (), row=columns)
