"""Keeps a log or a pipe from looking stuck, with few lines."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Self

_QUIET_S = 12.0
_SHARE_OF_AGE = 1 / 50  # The silence may grow with a job's age, so that a long job's log stays small.
_POLL_S = 0.5


class Heartbeat:
    """Prints what a job is doing whenever it has been silent for a while. Use it as a context manager."""

    def __init__(
        self, say: Callable[[str], object], activity: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.activity = activity
        self._say, self._clock = say, clock
        self._began = self._last_line = clock()
        self._has_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._has_stopped.set()
        self._thread.join()

    def heard(self) -> None:
        """Record that a line has just been printed."""
        self._last_line = self._clock()

    def silence(self) -> float:
        """Return the time since the last line, as a share of the longest silence that is allowed."""
        now = self._clock()
        return (now - self._last_line) / max(_QUIET_S, (now - self._began) * _SHARE_OF_AGE)

    def beat(self) -> None:
        """Print the activity, if the silence has lasted long enough."""
        if self.silence() >= 1:
            self.heard()
            self._say(
                f"Still going after {timedelta(seconds=round(self._clock() - self._began))}. {self.activity}"
            )

    def _run(self) -> None:
        with suppress(OSError):  # Nobody reads the pipe any more.
            while not self._has_stopped.wait(_POLL_S):
                self.beat()
