"""Copies a training run's metrics to Weights & Biases and TensorBoard, without ever holding the run up."""

import importlib.util
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Protocol

from raypipe.config.recipe import TrackingConfig
from raypipe.reporting.labels import Label
from raypipe.reporting.mirror_tensorboard import TensorBoardWriter
from raypipe.reporting.mirror_wandb import WandbWriter
from raypipe.util.errors import InputError, first_line
from raypipe.util.secrets import each_text, mask_keys, redact
from raypipe.util.storage import Folder, home

_log = logging.getLogger(__name__)
_PATIENCE_S = 30.0  # how long the end of a run waits for its mirrors

Point = tuple[int, dict[str, float], float]  # a step, some of its metrics, and when they were logged


class Writer(Protocol):
    """The client of one kind of mirror. Any method but `abort` may block or raise."""

    def open(self, run_id: str, label: Label) -> None: ...

    def write(self, points: list[Point]) -> None: ...

    def close(self, has_failed: bool) -> None: ...

    def abort(self) -> None:
        """Release what the writer holds. Another thread may be blocked in one of its methods."""


def check_mirrors(config: TrackingConfig) -> str:
    """Return a line that names the mirrors. Raise InputError if the package of one is not installed."""
    for name in config.mirrors:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # A plain folder, such as the ./wandb that W&B leaves, has no origin.
            raise InputError(
                f"tracking.mirrors names {name}, which is not installed. "
                f"Run `pip install 'raypipe[{name}]'`, or take it out of tracking.mirrors."
            )
    return f"metrics also go to {' and '.join(config.mirrors)}"


def make_mirrors(config: TrackingConfig, folder: Folder) -> list["Mirror"]:
    """Return the mirrors of the run in `folder`. Nothing is written until they are started."""
    check_mirrors(config)
    writers: dict[str, Writer] = {
        "tensorboard": TensorBoardWriter(folder / "tensorboard"),
        "wandb": WandbWriter(config.experiment, home()),
    }
    return [Mirror(name, writer, folder) for name, writer in writers.items() if name in config.mirrors]


@contextmanager
def mirror_warnings(show: Callable[[str], None]) -> Iterator[None]:
    """Send the mirrors' warnings to `show` during the block."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    _log.addHandler(handler := Handler())
    try:
        yield
    finally:
        _log.removeHandler(handler)


class Mirror:
    """Feeds one writer from a background thread. After any failure it warns once, and drops the rest.

    The file `mirrors/NAME.json` in the run directory holds the mirror's run id and the last step that it has
    of each metric. So a resume continues the same run and, as in MLflow, a step keeps its first value.
    """

    def __init__(self, name: str, writer: Writer, folder: Folder) -> None:
        self._name, self._writer, self._folder, self._file = name, writer, folder, f"mirrors/{name}.json"
        self._points: queue.SimpleQueue[Point | None] = queue.SimpleQueue()  # None marks the end.
        self._has_warned = threading.Lock()
        self._run_has_failed = False

    def start(self, label: Label, new_id: str) -> None:
        """Continue the mirror's run, or begin one with the id `new_id` if it has none."""
        masked = Label(**each_text(mask_keys, vars(label)))
        self._thread = threading.Thread(target=self._work, args=(masked, new_id), daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._points.put((step, dict(metrics), time.time()))

    def end(self, status: str) -> None:
        """Tell the mirror how the run ended, and return at once."""
        self._run_has_failed, self._deadline = status != "finished", time.monotonic() + _PATIENCE_S
        self._points.put(None)

    def wait(self) -> None:
        """After `end`, wait a limited time for the mirror to take what is left."""
        self._thread.join(self._deadline - time.monotonic())
        if self._thread.is_alive():
            self._warn(f"it did not finish within {_PATIENCE_S:g} s")
            self._writer.abort()
            self._thread.join(1)

    def _work(self, label: Label, new_id: str) -> None:
        try:
            run_id, last_steps = self._read_state(new_id)
            try:
                self._feed(label, run_id, dict(last_steps))
            except Exception:
                # What a client has taken may not have reached its server, so the next launch sends it again.
                with suppress(OSError):
                    self._write_state(run_id, last_steps)
                raise
        except Exception as error:  # Each client raises errors of its own.
            self._warn(first_line(error).rstrip("."))
            self._writer.abort()

    def _feed(self, label: Label, run_id: str, last_steps: dict[str, int]) -> None:
        self._write_state(run_id, last_steps)
        self._writer.open(run_id, label)
        has_ended = False
        while not has_ended:
            waiting = [self._points.get(), *(self._points.get() for _ in range(self._points.qsize()))]
            has_ended, points = None in waiting, []
            for step, metrics, moment in filter(None, waiting):
                new = {name: value for name, value in metrics.items() if step > last_steps.get(name, -1)}
                last_steps |= dict.fromkeys(new, step)
                points += [(step, new, moment)] if new else []
            if points:
                self._writer.write(points)
                self._write_state(run_id, last_steps)
        self._writer.close(self._run_has_failed)

    def _read_state(self, new_id: str) -> tuple[str, dict[str, int]]:
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            state = json.loads(self._folder.read(self._file))
            return str(state["run_id"]), {name: int(step) for name, step in state["last_steps"].items()}
        return new_id, {}

    def _write_state(self, run_id: str, last_steps: dict[str, int]) -> None:
        self._folder.write(self._file, json.dumps({"run_id": run_id, "last_steps": last_steps}).encode())

    def _warn(self, cause: str) -> None:
        if self._has_warned.acquire(blocking=False):
            _log.warning(
                "Warning: the %s mirror has stopped (%s). The run does not need it. "
                "To fill it in later, give the same command with this run's run.dir.",
                self._name,
                redact(cause),
            )
