"""Waiting for other processes."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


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


@contextmanager
def running(command, log, environment):
    with log.open("w") as output:
        process = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield
    finally:
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait(30)
