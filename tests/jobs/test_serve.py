"""`raypipe serve agent`, as a process with a Ray of its own."""

import subprocess
from contextlib import suppress

import openai
import psutil
import pytest
import requests

from tests.command import result_of
from tests.jobs.local_run import RAYPIPE
from tests.waiting import eventually, free_port

pytestmark = pytest.mark.slow
QUESTION = "Who founded Rome?"


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_it_writes_what_ask_writes_and_leaves_no_process_when_stopped(tmp_path, model_folder, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    agent = ["--recipe=quickstart", "model.device=cpu", "model.precision=fp32"]
    port, log = free_port(), tmp_path / "log"
    with log.open("w") as output:
        command = [*RAYPIPE, "serve", "agent", model_folder, *agent, f"--port={port}"]
        server = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        eventually(lambda: server.poll() is not None or "Serving" in log.read_text(), "the agent")
        assert requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok, log.read_text()
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", timeout=120)
        reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": QUESTION}])
        started = server.children(recursive=True)
    finally:
        with suppress(psutil.NoSuchProcess):
            server.terminate()
        status = server.wait(120)
    first_turn = result_of("ask", model_folder, QUESTION, *agent)["steps"][0]["wrote"]
    assert first_turn and first_turn in reply.choices[0].message.reasoning_content
    assert status == 130 and len(started) > 3, log.read_text()
    eventually(lambda: not any(map(is_alive, started)), "its processes to end", 60)
