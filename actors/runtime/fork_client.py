"""The script that a private Ray runs to start a worker. It asks `forking.py` for one, and waits for its end.

It must start in milliseconds, so it imports only the standard library.
"""

import json
import os
import resource
import socket
import sys
from contextlib import suppress

SETTINGS = "RAYPIPE_FORK_SERVER"
_CONTEXT = "--serialized-runtime-env-context="


def main() -> None:
    address, usual_launcher, allowed = json.loads(os.environ[SETTINGS])
    contexts = [each.removeprefix(_CONTEXT) for each in sys.argv if each.startswith(_CONTEXT)]
    arguments = [each for each in sys.argv[1:] if not each.startswith((_CONTEXT, "--language="))]
    context = json.loads(contexts[0]) if contexts else {}
    variables = context.get("env_vars", {})
    # Any other runtime_env, such as that of a plug-in's own Ray task, may need a new interpreter.
    is_plain = (
        all(name.startswith("__RAY_") or allowed.get(name) == value for name, value in variables.items())
        and context.get("py_executable", sys.executable) == sys.executable
        and not (context.get("command_prefix") or context.get("container") or arguments[0].startswith("-"))
    )
    if is_plain:
        _run_in_fork(address, arguments, dict(os.environ) | variables)
    os.execv(sys.executable, [sys.executable, usual_launcher, *sys.argv[1:]])


def _run_in_fork(address: str, arguments: list[str], environment: dict[str, str]) -> None:
    """Have the server start the worker, and last as long as that does. Return only if there is no server."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b"\0"], [1, 2])
        request = [arguments, environment, resource.getrlimit(resource.RLIMIT_NOFILE)]
        link.sendall(f"{json.dumps(request)}\n".encode())
        if link.recv(1):
            os.dup2(link.fileno(), 0)
            with suppress(OSError):
                os.execlp("cat", "cat")  # It waits for the socket to close in a tenth of Python's memory.
            link.recv(1)
            sys.exit()


if __name__ == "__main__":
    main()
