"""`raypipe train`, as a process."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
from mlflow import MlflowClient

from tests.tiny_run import tiny_overrides

RAYPIPE = [sys.executable, "-m", "jobs.cli"]


class LocalRun:
    """A run with a Ray of its own, and every process that it was seen to start."""

    def __init__(self, model_folder, folder, *settings, wrapper=(), **environment):
        self.dir = folder / "run"
        self.seen, self.listening = set(), set()
        command = [
            *wrapper,
            *RAYPIPE,
            "train",
            "quickstart",
            *tiny_overrides(model_folder, self.dir, *settings),
        ]
        self.process = subprocess.Popen(
            command,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell makes its background jobs ignore Ctrl-C, and the suite may be one.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_for(self, done):
        deadline = time.monotonic() + 400
        while not done():
            assert time.monotonic() < deadline
            with suppress(psutil.NoSuchProcess):
                self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
            if self.seen:
                pids = {process.pid for process in self.seen}
                sockets = (
                    each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN
                )
                self.listening.update(each.laddr.ip for each in sockets if each.pid in pids)
            time.sleep(0.5)

    def end(self, is_tracked=True):
        self.wait_for(lambda: self.process.poll() is not None)
        left = []
        for process in self.seen:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(" ".join(process.cmdline())[:200])
        assert len(self.seen) > 10
        assert [name for name in left if "resource_tracker" not in name] == []
        self.stdout, self.stderr = self.process.communicate(timeout=60)
        self.summary = json.loads((self.dir / "summary.json").read_text())
        if not is_tracked:
            return self.process.returncode, self.summary["status"]
        tracked = MlflowClient(self.summary["mlflow"]["uri"]).get_run(self.summary["mlflow"]["run_id"])
        return self.process.returncode, self.summary["status"], tracked.info.status
