"""Reads groups from the queue as they become ready, so that a learner's next batch waits for it."""

import threading
from collections.abc import Sequence

from ray.actor import ActorHandle

from actors.runtime.waiting import get_within
from actors.workers.queue import Key, Queue
from raypipe.flow.timing import Timing
from raypipe.tree import Group
from raypipe.tree_arrow import from_streams

_READ_EVERY_S = 0.5


class BatchReader:
    """One rank's decoded groups. Run `read_ahead` in a thread, and `take` each batch from another."""

    def __init__(self, queue: ActorHandle[Queue], timeout_s: float) -> None:
        self._queue, self._timeout_s = queue, timeout_s
        self._groups: dict[Key, tuple[Group, Timing]] = {}
        self._lock, self._is_closed = threading.Lock(), threading.Event()

    def read_ahead(self) -> None:
        while not self._is_closed.wait(_READ_EVERY_S):
            with self._lock:
                self._read()

    def take(self, keys: Sequence[Key]) -> list[tuple[Group, Timing]]:
        """Return the groups of the batch in flight."""
        with self._lock:
            if any(key not in self._groups for key in keys):
                self._read()
            return [self._groups[key] for key in keys]

    def close(self) -> None:
        self._is_closed.set()

    def _read(self) -> None:
        """Decode the groups that are new, and forget those that were trained or are no longer due."""
        keys, new = get_within(self._timeout_s, "queued groups", self._queue.unread.remote(set(self._groups)))
        groups = from_streams(queued.stream for queued in new.values()) if new else []
        self._groups |= {key: (group, new[key].timing) for key, group in zip(new, groups, strict=True)}
        self._groups = {key: self._groups[key] for key in keys}
