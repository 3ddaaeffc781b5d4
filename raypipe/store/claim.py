"""An exclusive claim on a run directory, which ends when the process that holds it ends."""

import errno
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Self

from filelock import lock_descriptor

from raypipe.util.errors import InputError, RunError
from raypipe.util.storage import Folder

CLAIM = ".claim"
BEAT_S = 5.0
_MISSED_BEATS = 4
_SILENT_S = 60  # An onlooker allows more than those beats, since its clock may differ from the store's.


class Claim:
    """A context manager that keeps other processes out of a run directory.

    On a disk the claim is a file lock, which the system releases if the process dies. In an object store it
    is a heartbeat: the holder rewrites the claim file every `BEAT_S` seconds.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self._token = folder, secrets.token_hex(8)
        self._is_released, self._is_lost = threading.Event(), False

    def __enter__(self) -> Self:
        try:
            self._lock() if self._folder.local_path else self._start_heartbeat()
        except OSError as error:
            raise write_error(self._folder, error) from None
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder.local_path:
            self._file.close()
            return
        self._is_released.set()
        self._heartbeat.join(60)
        with suppress(OSError):
            if not self._is_lost:
                self._folder.write(CLAIM, b"")

    def check(self) -> None:
        """Raise ClaimLost if another process has taken over the heartbeat."""
        if self._is_lost:
            raise ClaimLost(f"Another process has taken over {self._folder.location}.")

    def _lock(self) -> None:
        """Take an flock on the claim file, and write our note into it. Closing the file releases the lock.

        The file is opened here, and not by `FileLock`, which can fall back to a soft lock and does not tell a
        failure to open the file from a failure to lock it.
        """
        assert self._folder.local_path
        self._folder.local_path.mkdir(parents=True, exist_ok=True)
        self._file = (self._folder.local_path / CLAIM).open("a+b", buffering=0)
        try:
            is_locked = lock_descriptor(self._file.fileno(), blocking=False)
        except OSError:  # A mounted bucket, or Lustre without flock.
            self._file.close()
            raise InputError(
                f"{self._folder.location} is on a disk with no locks. Give run.dir as a URI."
            ) from None
        if not is_locked:
            self._file.close()
            raise self._in_use_error()
        self._file.truncate(0)
        self._file.write(self._note())

    def _start_heartbeat(self) -> None:
        """Wait to see that any earlier holder has stopped its heartbeat, and then start ours."""
        if previous_note := self._read():
            for _ in range(_MISSED_BEATS):
                time.sleep(BEAT_S)
                if self._read() not in (previous_note, b""):
                    raise self._in_use_error()
        self._folder.write(CLAIM, self._note())
        time.sleep(BEAT_S / 5)  # If two processes claim at once, the later write wins.
        if self._token.encode() not in self._read():
            raise self._in_use_error()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def _beat(self) -> None:
        while not (self._is_lost or self._is_released.wait(BEAT_S)):
            with suppress(OSError):
                self._is_lost = self._token.encode() not in self._read()
                if not self._is_lost:
                    self._folder.write(CLAIM, self._note())

    def _note(self) -> bytes:
        """Return the content of the claim file, which identifies this process and changes on each beat."""
        who = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token, "time": time.time()}
        return json.dumps(who).encode()

    def _read(self) -> bytes:
        try:
            return self._folder.read(CLAIM)
        except FileNotFoundError:
            return b""

    def _in_use_error(self) -> InputError:
        who = "another process"
        with suppress(ValueError, LookupError, TypeError):
            who = "process {pid} on {host}".format(**json.loads(self._read()))
        return InputError(
            f"{self._folder.location} is in use by {who}. Stop that, or choose another run.dir."
        )


def is_claimed(folder: Folder) -> bool:
    """Return whether a live process holds the folder. Raise OSError if its disk has no locks."""
    if not folder.has(CLAIM):
        return False
    if not folder.local_path:
        return bool(folder.read(CLAIM)) and time.time() - folder.modified(CLAIM) < _SILENT_S
    with (folder.local_path / CLAIM).open("rb") as file:
        try:  # A shared lock needs no right to write, and two onlookers do not take each other for a run.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def write_error(folder: Folder, error: OSError) -> InputError:
    """Return the error for a run directory that cannot be written."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cause = "the disk is full. Make room, and give the same command again." if is_full else error
    return InputError(f"Cannot write to run.dir {folder.location}: {cause}")


class ClaimLost(RunError):
    """An error for a run directory that another process has taken over. Nothing more may be written."""
