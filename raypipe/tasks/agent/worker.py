"""The processes that run the user's agent. Each plays one episode at a time, so a crash costs only that.

As a script, this is the fork server: it imports the agent's libraries once, and forks a worker for each
socket that it is sent. A worker reads pickles from its socket, and answers each with a line of JSON.
"""

import ast
import asyncio
import inspect
import json
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from raypipe.config.env import AgentEnvConfig
from raypipe.problem import Problem
from raypipe.tasks.user_code.loading import code_of, loaded_module
from raypipe.util.errors import InputError
from raypipe.util.secrets import MASK
from raypipe.util.seeds import reseed_libraries
from raypipe.util.streams import redact_streams

_MAX_ANSWER_CHARACTERS = 1_000_000
Run = Callable[[Problem, str, str], Any]


def serve_forks(control: socket.socket) -> None:
    redact_streams()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no worker stays as a zombie.
    # The agent may start another Python, which must not be given this one's whole path.
    config, os.environ["PYTHONPATH"], scratch = pickle.load(sys.stdin.buffer)
    if config.file:
        _import_libraries(code_of(config))
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if not os.fork():
                control.close()
                _work(link, config, Path(scratch))


def _import_libraries(code: str | dict[str, str] | bytes) -> None:
    """Run the imports that open the agent's file, so that the workers share their time and memory.

    The agent's own code runs only in the workers, which must not share a connection or lose a thread.
    """
    sources = code if isinstance(code, dict) else {"": code}
    own = {file.partition("/")[0].removesuffix(".py") for file in sources}
    with suppress(Exception):  # A worker reports it, with its line.
        module = ast.parse(next(iter(sources.values())))
        for statement in module.body[ast.get_docstring(module) is not None :]:
            match statement:
                case ast.Import(aliases):
                    names = [alias.name for alias in aliases]
                case ast.ImportFrom(str(name), _, 0):
                    names = [name]
                case _:
                    return
            if any(name.partition(".")[0] in own for name in names):
                return
            for name in names:
                import_module(name)


def _work(link: socket.socket, config: AgentEnvConfig, scratch: Path) -> NoReturn:
    def send(**message: Any) -> None:
        link.sendall(f"{json.dumps(message)}\n".encode())

    try:
        os.setsid()  # Killing this group ends whatever the agent started, too.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        link.set_inheritable(False)
        reseed_libraries()
        send(pid=os.getpid())
        run, jobs = (
            partial(_run_command, config.command, scratch / str(os.getpid()))
            if config.command
            else _load(config),
            link.makefile("rb"),
        )
        send()
        # One loop for all episodes, since a client that the agent keeps is tied to its loop.
        with asyncio.Runner() as loop:
            while jobs.peek(1):
                send(**_play(run, loop, *pickle.load(jobs)))
    except InputError as error:
        send(bad_input=str(error))
    finally:
        os._exit(0)


def _load(config: AgentEnvConfig) -> Run:
    with loaded_module(config) as module:
        try:
            inspect.signature(run := getattr(module, "run", None)).bind("problem", "base_url", "api_key")  # type: ignore[arg-type]
        except TypeError:
            raise InputError(f"{config.file} needs a function `run(problem, base_url, api_key)`.") from None
    return run  # type: ignore[return-value]


def _play(run: Run, loop: asyncio.Runner, problem: Problem, base_url: str, key: str) -> dict[str, Any]:
    try:
        result = run(problem, base_url, key)
        if inspect.isawaitable(result):
            result = loop.run(asyncio.wait_for(result, None))
    except InputError:
        raise
    except BaseException as error:
        cause, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
        return {"error": cause.replace(key, MASK)[:300], "trace": trace.replace(key, MASK)[-8000:]}
    if result is None or isinstance(result, str):
        return {"answer": result and result[:_MAX_ANSWER_CHARACTERS]}
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if hasattr(result, "__float__") and math.isfinite(result):
            return {"reward": float(result)}
    raise InputError(
        f"The agent returned {result!r:.100}. It must return its reward as a finite number, or its answer as "
        "a text, or None for no answer."
    )


def _run_command(command: list[str], reward: Path, problem: Problem, base_url: str, key: str) -> float | str:
    """Run a command as the agent. Its reward goes in a file, since its output may be the model's text."""
    reward.unlink(missing_ok=True)
    variables = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": key, "RAYPIPE_REWARD_FILE": str(reward)}
    fields = {name: getattr(problem, name) for name in ("id", "question", "answers", "prompt", "row")}
    given = f"{json.dumps(fields, default=str)}\n".encode()
    # Files, since a pipe would stay open for as long as any child that the command leaves behind.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        done = subprocess.run(command, input=given, env=os.environ | variables, stdout=output, stderr=log)
        answer, logged = (
            os.pread(each.fileno(), 1 << 22, 0).decode(errors="replace") for each in (output, log)
        )
    sys.stderr.write(logged.replace(key, MASK))
    if done.returncode:
        raise RuntimeError(f"the command exited with {done.returncode}: {logged.strip()[-200:]}")
    if not reward.exists():
        return answer.strip()
    try:
        return float(reward.read_text())
    except ValueError as error:
        raise InputError(f"The agent must write one number to RAYPIPE_REWARD_FILE: {error}") from None


if __name__ == "__main__":
    serve_forks(socket.socket(fileno=int(sys.argv[1])))
