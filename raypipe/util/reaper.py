"""Ends every process that a private Ray or vLLM has started, even if their owner is killed.

Those processes are known by a *mark*: an environment variable with a random name, which they inherit. Unlike
a parent's id, it survives the parent's exit. This file also runs as a script, so it imports no other of ours.
"""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_EXIT_S = 10


class Reaper:
    """Starts a small process that waits for this one to exit, and then kills the marked processes."""

    def __init__(self) -> None:
        self._mark = f"RAYPIPE_RUN_{secrets.token_hex(8).upper()}"
        self._watcher = subprocess.Popen(
            [sys.executable, "-P", __file__, self._mark],
            stdin=subprocess.PIPE,  # The kernel closes this pipe however this process ends.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A signal to our whole process group must spare it.
        )

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Mark the processes that are started in the block."""
        # Without SPT_NOENV, a process that sets its title, as Ray's workers do, overwrites its environment.
        added = {name: "1" for name in (self._mark, "SPT_NOENV") if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]

    @contextmanager
    def reaping(self) -> Iterator[None]:
        """Kill whatever is left of the marked processes after the block, which may stop them gently."""
        known = _marked(self._mark)  # An unmarked child is found only while its parent lives.
        try:
            yield
        finally:
            with self._watcher:  # After a second Ctrl-C here, the watcher finishes the work.
                _kill_all(self._mark, known)
                self._watcher.kill()


def _marked(mark: str) -> set[psutil.Process]:
    """Return the running processes that have the mark, with their descendants."""
    found: set[psutil.Process] = set()
    since = psutil.Process().create_time()  # An older process cannot be ours, so it is not looked at.
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process not in found and process.create_time() >= since and mark in process.environ():
                found |= {process, *process.children(recursive=True)}
    return found


def _kill_all(mark: str, known: set[psutil.Process]) -> None:
    """Kill the known and the marked processes until none is left, since a dying one may start another."""
    deadline = time.monotonic() + _EXIT_S
    while (known := set(filter(_is_alive, known | _marked(mark)))) and time.monotonic() < deadline:
        for process in known:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    sys.stdin.read()
    _kill_all(sys.argv[1], set())
