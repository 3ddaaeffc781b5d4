"""Writes metrics as TensorBoard's event files, on a disk or in an object store."""

import io
import time
from typing import TYPE_CHECKING

from raypipe.reporting.labels import Label
from raypipe.util.storage import Folder

if TYPE_CHECKING:
    from raypipe.reporting.mirrors import Point


class TensorBoardWriter:
    """Appends to one event file for each launch. An object cannot grow, so there each write is a new file."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._file = folder, ""

    def open(self, run_id: str, label: Label) -> None:
        """Do nothing: to TensorBoard, the folder is the run."""

    def write(self, points: list["Point"]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(content := io.BytesIO())
        path = self._folder.local_path
        if not (path and self._file):
            self._file = f"events.out.tfevents.{time.time():.6f}.raypipe"  # They are read in this order.
            # Without this version, TensorBoard takes an evaluation that ends late for a restart.
            records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for step, metrics, moment in points:
            values = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
            event = Event(wall_time=moment, step=step, summary=Summary(value=values))
            records.write(event.SerializeToString())
        if path:  # Not `Folder.write`, whose temporary file TensorBoard would take for an event file.
            path.mkdir(parents=True, exist_ok=True)
            with (path / self._file).open("ab") as file:
                file.write(content.getvalue())
        else:
            self._folder.write(self._file, content.getvalue())

    def close(self, has_failed: bool) -> None:
        """Do nothing: no file stays open."""

    def abort(self) -> None:
        """Do nothing: no file stays open."""
