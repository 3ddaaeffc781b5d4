"""Starts, reuses and kills the worker processes that run the user's agent."""

import asyncio
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from raypipe.config.env import AgentEnvConfig
from raypipe.problem import Problem
from raypipe.tasks.user_code.loading import code_of
from raypipe.util.errors import InputError, Outage
from raypipe.util.reaper import Reaper

_MAX_LINE_BYTES = 16 << 20


class EpisodeFailed(Outage):
    """An episode whose agent hung, crashed or never called the model. It has no reward."""


class WorkerDied(EpisodeFailed):
    """The end of a worker's process, which its agent may or may not have caused."""


class Worker:
    """One worker, as the generator sees it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.pid: int | None = None

    @property
    def is_alive(self) -> bool:
        return not self._reader.at_eof()

    async def load(self) -> None:
        """Wait until it has loaded the agent. Raise InputError if it cannot."""
        self.pid = (await self._receive())["pid"]
        await self._receive()

    async def play(self, problem: Problem, base_url: str, key: str) -> dict[str, Any]:
        """Run the agent once. Return its `reward`, its `answer`, or else its `error` and `trace`."""
        self._writer.write(pickle.dumps((problem, base_url, key)))
        return await self._receive()

    def kill(self) -> None:
        self._writer.close()
        if self.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(await self._reader.readuntil())
        except (asyncio.IncompleteReadError, ConnectionError):
            raise WorkerDied("the agent's process died") from None
        if "bad_input" in message:
            raise InputError(message["bad_input"])
        return message


class WorkerPool:
    """At most `env.concurrency` workers. They end with this process, even if it is killed."""

    def __init__(self, config: AgentEnvConfig) -> None:
        self._config, self._slots = config, asyncio.Semaphore(config.concurrency)
        self._idle: list[Worker] = []
        self._reaper: Reaper | None = None
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker]:
        """Yield a worker that has loaded the agent. If the block raises, the worker is killed."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.is_alive]
            worker = self._idle.pop() if self._idle else await self._fork()
            try:
                if worker.pid is None:
                    await self._load(worker)
                yield worker
            except BaseException:
                worker.kill()
                raise
            self._idle.append(worker)

    async def close(self) -> None:
        self._slots = asyncio.Semaphore(0)
        for worker in self._idle:
            worker.kill()
        if self._server and self._reaper:
            (process, control), self._server = self._server, None
            with self._reaper.reaping():
                control.close()
            process.wait()
            self._scratch.cleanup()

    async def _load(self, worker: Worker) -> None:
        try:
            await asyncio.wait_for(worker.load(), seconds := max(self._config.timeout_s, 120))
        except TimeoutError:
            raise EpisodeFailed(f"importing the agent took over {seconds:g} s") from None

    async def _fork(self) -> Worker:
        if self._server is None or self._server[0].poll() is not None:
            self._server = self._start_server()
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # If the server has just died, so has this worker.
            socket.send_fds(self._server[1], [b"\0"], [theirs.fileno()])
        return Worker(*await asyncio.open_unix_connection(sock=ours, limit=_MAX_LINE_BYTES))

    def _start_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        if self._config.file:
            code_of(self._config)  # Afterwards the config carries it.
        if self._reaper is None:
            self._reaper, self._scratch = Reaper(), tempfile.TemporaryDirectory(prefix="raypipe-agent-")
        ours, theirs = socket.socketpair()
        direct = ",".join(
            filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"])
        )
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "no_proxy": direct, "NO_PROXY": direct}
        with theirs, self._reaper.marking(), tempfile.TemporaryFile() as config:
            pickle.dump((self._config, os.environ.get("PYTHONPATH", ""), self._scratch.name), config)
            config.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=config,
                stdout=2,  # Our own standard output may be a command's JSON.
                pass_fds=[theirs.fileno()],
                env=os.environ | variables,
                start_new_session=True,  # The first Ctrl-C lets the running episodes finish.
            )
        return process, ours
