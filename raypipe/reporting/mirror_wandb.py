"""Sends metrics to Weights & Biases, through a process of its own.

W&B's client hooks the streams, the exceptions and the exit of the process that imports it, and has calls that
never return during an outage. A separate process can be killed, and it has no secrets on its command line.
This file is also that process's script, so it imports no other of ours.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raypipe.reporting.labels import Label
    from raypipe.reporting.mirrors import Point

# Only what we pass is sent: no output, code, git remote, list of packages or description of the machine.
_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    # The process then ends by itself, even if the driver was killed during an outage.
    "finish_timeout": 25,
    "finish_timeout_raises": True,
}


class WandbWriter:
    """Starts the process, sends it each request as a line of JSON, and waits for its reply."""

    def __init__(self, experiment: str, home: Path) -> None:
        project = re.sub(r"[/\\#?%:]", "-", experiment.strip("/"))  # W&B refuses these characters.
        defaults = {"WANDB_PROJECT": project, "WANDB_DIR": str(home), "WANDB_ERROR_REPORTING": "false"}
        # Taken now, since a process that inherited the mark of Ray's processes would be killed with them.
        self._environment = defaults | dict(os.environ)
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, run_id: str, label: "Label") -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],  # -P keeps this file's neighbours off the import path.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self._environment,
            start_new_session=True,  # Ctrl-C is for the driver, which then ends the mirror in order.
        )
        group, job = label.tags["group"], label.tags["job"]
        self._ask({"id": run_id, "name": label.name, "group": group, "job_type": job, "config": label.params})

    def write(self, points: list["Point"]) -> None:
        self._ask({"rows": [metrics | {"step": step} for step, metrics, _ in points]})

    def close(self, has_failed: bool) -> None:
        self._ask({"exit_code": int(has_failed)})
        assert self._process
        self._process.communicate()

    def abort(self) -> None:
        if self._process:
            self._process.kill()  # W&B's own service ends when its parent does.
            self._process.wait()

    def _ask(self, request: dict[str, Any]) -> None:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(request, default=float).encode() + b"\n")
        self._process.stdin.flush()
        if error := json.loads(self._process.stdout.readline() or '"its process has ended"'):
            raise RuntimeError(error)


def _serve(replies: IO[str]) -> None:
    """Carry out the requests on standard input. Reply `null` to each one that succeeds."""
    import wandb

    run = wandb.init(**json.loads(input()), resume="allow", settings=wandb.Settings(**_SETTINGS))
    # W&B's own step cannot go back, and an evaluation may end after later steps have been logged.
    run.define_metric("*", step_metric="step")
    print("null", file=replies, flush=True)
    request: dict[str, Any] = {}
    with suppress(EOFError, BrokenPipeError):  # The driver was killed.
        while "rows" in (request := json.loads(input())):
            for row in request["rows"]:
                run.log(row)
            print("null", file=replies, flush=True)
    run.finish(request.get("exit_code", 1))
    print("null", file=replies, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as to_driver:
        os.dup2(2, 1)  # Nothing that W&B prints may pass for a reply.
        try:
            _serve(to_driver)
        except Exception as failure:
            print(json.dumps(f"{type(failure).__name__}: {failure}"), file=to_driver, flush=True)
