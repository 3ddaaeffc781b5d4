"""Makes a private Ray fork its workers from one process that has already imported their libraries.

Each role would otherwise import Ray, and some torch and transformers, for itself. Ray runs `fork_client.py`
in place of its own launcher, and that asks the server in this file for a fork.
"""

import atexit
import ctypes
import gc
import json
import os
import resource
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from actors.runtime import fork_client
from actors.runtime.patches import worker_launcher
from raypipe.util.seeds import reseed_libraries

_START = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); import {0}; {0}.serve(*sys.argv[2:])"
# glibc's M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MMAP_MAX, for a worker that need not keep freed memory.
_USUAL_MALLOC = {-1: 64 << 20, -3: 32 << 20, -4: 65536}


@contextmanager
def forked_workers(modules: Sequence[str], variables: Mapping[str, str]) -> Iterator[None]:
    """Have a Ray that is started in the block fork its workers, with `modules` imported and `variables` set.

    The server runs until the caller's reaper ends it. If it is gone, workers start in Ray's usual way.
    """
    address = str(Path(tempfile.mkdtemp(prefix="raypipe-forks-"), "socket"))
    atexit.register(shutil.rmtree, Path(address).parent, ignore_errors=True)
    # The path may be too long for a socket.
    with socket.socket(socket.AF_UNIX) as listener, suppress(OSError):
        listener.bind(address)
        listener.listen()
        arguments = [json.dumps(sys.path), str(listener.fileno()), *modules]
        subprocess.Popen(
            [sys.executable, "-P", "-c", _START.format(__name__), *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            # One thread, as Ray gives a worker. A pool of OpenMP threads would not survive a fork.
            env=os.environ | {"OMP_NUM_THREADS": "1", **variables},
            start_new_session=True,
        )
    with worker_launcher(fork_client.__file__) as usual:
        os.environ[fork_client.SETTINGS] = json.dumps([address, usual, dict(variables)])
        try:
            yield
        finally:
            del os.environ[fork_client.SETTINGS]


def serve(descriptor: str, *modules: str) -> None:
    """Import the modules, and fork a worker for each request. It returns only in a worker that has ended."""
    gc.disable()  # Nothing that is imported is garbage, and a collection would touch every shared page.
    with socket.socket(fileno=int(descriptor)) as listener:
        # Ray reads its settings from the environment on import, and only a request brings that.
        _import(name for name in modules if not name.startswith("actors"))
        while True:
            link, _ = listener.accept()
            _, streams, *_ = socket.recv_fds(link, 1, 2)
            with link.makefile("rb") as lines, suppress(json.JSONDecodeError):  # The client may have died.
                arguments, environment, open_files = json.loads(lines.readline())
                os.environ.clear()
                os.environ.update(environment)
                _import(modules)
                gc.freeze()
                signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no worker stays as a zombie.
                if not os.fork():
                    break
            for each in (link.detach(), *streams):
                os.close(each)
    _become_worker(link, streams, open_files)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def _import(modules: Iterable[str]) -> None:
    for name in modules:
        import_module(name)


def _become_worker(link: socket.socket, streams: list[int], open_files: tuple[int, int]) -> None:
    """Give this fork what a worker that Ray had started would have, and tell the client that it runs."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    for target, stream in enumerate(streams, 1):
        os.dup2(stream, target)
        os.close(stream)
    with suppress(OSError):  # If memory runs out, the kernel should end a worker before anything else.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if "GLIBC_TUNABLES" not in os.environ and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting in _USUAL_MALLOC.items():
            mallopt(*setting)
    reseed_libraries()
    gc.enable()
    link.sendall(b"\0")
    link.detach()  # It closes when this process ends, and the client then ends too.
