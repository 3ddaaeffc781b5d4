"""Waiting for other processes."""

import socket
import time
from contextlib import suppress


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def eventually(probe, what, seconds=400):
    """The probe's first true result. A server that is not up yet, or a file, counts as false."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := probe():
                return result
        time.sleep(pause := min(2 * pause, 0.5))
    raise AssertionError(f"Waited {seconds} s for {what}.")
