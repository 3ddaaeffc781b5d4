"""The run directory: the names and forms of its files."""

import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from raypipe.config.kept import KEPT_FILE
from raypipe.config.recipe import Recipe, RunConfig
from raypipe.config.roles import ModelConfig
from raypipe.config.section import Section
from raypipe.data.records import to_json_lines
from raypipe.evaluation.predictions import Prediction
from raypipe.models.chat_template import tokenizer_contents
from raypipe.store.claim import CLAIM, write_error
from raypipe.store.journal import Journal
from raypipe.tree import Group
from raypipe.tree_arrow import from_table, to_table
from raypipe.util.errors import InputError
from raypipe.util.secrets import each_text, mask_keys, mask_setting, redact
from raypipe.util.storage import Folder

FORMAT = 1
REPORT = "report.html"
_STEP_FILE = r"(?:step|test|validation)-(\d{6,})\.(?:parquet|jsonl)"
HISTORY_KEYS = {"test": "eval", "validation": "validation"}  # in summary.json


def run_location(config: RunConfig) -> str:
    """Return the location of the run directory. Raise InputError if it holds something other than a run."""
    location = config.dir or f"runs/{config.name}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    folder = Folder(location)
    try:
        names = folder.names()
    except OSError as error:
        raise InputError(f"run.dir {location} cannot be used: {error}") from None
    if names and CLAIM not in names and not {"summary.json", "config.yaml"} <= set(names):
        raise InputError(f"run.dir {location} is not empty, and holds no run. Choose a new one.")
    return folder.location


def public_values(recipe: Section) -> dict[str, Any]:
    """Return the recipe as plain values, with secrets masked. A prompt is never changed."""
    return _mask_options(each_text(mask_setting, recipe.model_dump(mode="json")))


def _mask_options(value: Any) -> Any:
    """Return nested values with the known keys masked in every `options`, however deep that lies."""
    if isinstance(value, dict):
        return {k: each_text(mask_keys, v) if k == "options" else _mask_options(v) for k, v in value.items()}
    return [_mask_options(each) for each in value] if isinstance(value, list) else value


def predictions_file(split: str, step: int) -> str:
    return f"eval/{split}-{step:06d}.jsonl"


def trees_file(step: int) -> str:
    return f"trees/step-{step:06d}.parquet"


def bad_batch_file(step: int) -> str:
    return f"bad_batches/step-{step:06d}.parquet"


def from_parquet(content: bytes) -> list[Group]:
    return from_table(pq.read_table(pa.BufferReader(content)))


def to_parquet(groups: Iterable[Group]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(to_table(groups), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


class RunDirectory:
    """The reader and writer of a run's files."""

    def __init__(self, location: str) -> None:
        self.folder = Folder(location)
        self.checkpoints = self.folder / "checkpoints"
        self.world_corpus = (self.folder / "world/corpus.jsonl").location
        self._metrics = Journal(self.folder, "metrics", "step")
        self._dropped = Journal(self.folder, "dropped", "group")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError into an InputError, for writes at a job's start and end, which nothing retries."""
        try:
            yield
        except OSError as error:
            raise write_error(self.folder, error) from None

    def write_config(self, recipe: Recipe) -> None:
        text = yaml.safe_dump(public_values(recipe), sort_keys=False, allow_unicode=True)
        with self.writing():
            self.folder.write("config.yaml", text.encode())

    def write_shipped(self, texts: dict[str, str]) -> None:
        """Keep the text of the shipped recipes that the command read, for a resume to read again."""
        with self.writing():
            self.folder.write(KEPT_FILE, json.dumps(texts, indent=2).encode())

    def check_shared(self) -> None:
        """Raise InputError if this node cannot see the run directory.

        Otherwise a role on another node would write to that node's own disk.
        """
        if not self.folder.has("config.yaml"):
            raise InputError(
                f"The learner's node cannot see run.dir {self.folder.location}. "
                "Use a URI, or storage that every node has mounted at the same path."
            )

    def write_tokenizer(self, model: ModelConfig) -> None:
        for name, content in tokenizer_contents(model).items():
            with self.writing():
                self.folder.write(f"tokenizer/{name}", content)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.folder.write("summary.json", json.dumps(summary, indent=2).encode())

    def write_metrics(self, lines: Iterable[dict[str, float]]) -> None:
        self._metrics.replace(map(_finite, lines))

    def add_metrics(self, line: dict[str, float]) -> None:
        """Add a step's line to the metrics, in place of any that the step had."""
        self._metrics.put([_finite(line)])

    def write_predictions(self, split: str, step: int, predictions: Sequence[Prediction]) -> None:
        self.folder.write(predictions_file(split, step), to_json_lines(map(vars, predictions)))

    def write_trees(self, step: int, groups: Sequence[Group]) -> None:
        self.folder.write(trees_file(step), to_parquet(groups))

    def write_bad_batch(self, step: int, groups: Sequence[Group]) -> None:
        self.folder.write(bad_batch_file(step), to_parquet(groups))

    def evaluated_steps(self, split: str) -> list[int]:
        names = (re.fullmatch(rf"{split}-(\d+)\.jsonl", name) for name in (self.folder / "eval").names())
        return sorted(int(found[1]) for found in names if found)

    def read_predictions(self, split: str, step: int, questions: int = 0) -> list[Prediction] | None:
        """Return an evaluation's predictions, or None if they are gone, damaged or fewer than `questions`."""
        try:
            lines = self.folder.read(predictions_file(split, step)).splitlines()
            return [Prediction(**json.loads(line)) for line in lines] if len(lines) >= questions else None
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def write_dropped(self, problems: Sequence[dict[str, Any]]) -> None:
        self._dropped.replace(map(_masked, problems))

    def add_dropped(self, problems: Sequence[dict[str, Any]]) -> None:
        self._dropped.put(map(_masked, problems))

    def merge_parts(self) -> None:
        """Make metrics.jsonl and dropped.jsonl complete, which in an object store they may not yet be."""
        self._metrics.merge()
        self._dropped.merge()

    def discard_after(self, step: int) -> None:
        """Remove the trees, predictions and bad batches of the steps after `step`."""
        for folder in (self.folder / name for name in ("trees", "eval", "bad_batches")):
            for name in folder.names():
                if (found := re.fullmatch(_STEP_FILE, name)) and int(found[1]) > step:
                    folder.remove(name)


def _finite(line: dict[str, float]) -> dict[str, float | None]:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {
        name: value if value is not None and math.isfinite(value) else None for name, value in line.items()
    }


def _masked(problem: dict[str, Any]) -> dict[str, Any]:
    return problem | {"reason": redact(problem["reason"])}
