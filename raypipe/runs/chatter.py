"""Sends whatever libraries print to the run's log file."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from raypipe.storage import Folder

LOG_NAME = "run.log"


@contextmanager
def chatter_to_log(folder: Folder) -> Iterator[IO[str]]:
    """Yields the real standard error. Descriptors are redirected, since Ray's core bypasses Python."""
    with tempfile.TemporaryDirectory() as scratch:
        path = (folder.local_path or Path(scratch)) / LOG_NAME
        _flush()
        with path.open("ab") as log, os.fdopen(os.dup(1), "w") as out, os.fdopen(os.dup(2), "w") as error:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                yield error
            finally:
                _flush()
                os.dup2(out.fileno(), 1)
                os.dup2(error.fileno(), 2)
                if folder.local_path is None:
                    folder.write(LOG_NAME, path.read_bytes())


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
