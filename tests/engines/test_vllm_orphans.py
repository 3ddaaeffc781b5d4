"""vLLM's processes, which hold a GPU's memory, end with the process that started them."""

import os
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

from tests.engines.test_contract import SHAPE
from tests.jobs.autoscaled import RAY
from tests.processes import is_alive
from tests.tiny_folder import save_tiny_model
from tests.waiting import eventually, free_port, running

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

USERS_RAY = {
    "RAY_process_group_cleanup_enabled": "0",  # By default, Ray itself kills what a dead actor has started.
    # Ray would ask cloud metadata addresses where it runs.
    "http_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1",
}
# Each script writes the id of the process that has the engine to a file, and then waits.
OWNER = """
import os, pathlib, sys, time
folder, parallel = sys.argv[1], int(sys.argv[2])
class Owner:
    async def start(self):
        from raypipe.config.roles import GeneratorConfig, ModelConfig
        from raypipe.engines.choice import start_engine
        from raypipe.models.tokenizer import Tokenizer
        config = GeneratorConfig(engine="vllm", cache_tokens=2048, batch_tokens=256, tensor_parallel=parallel)
        self.engine = start_engine(ModelConfig(name=folder, precision="fp32"), Tokenizer(folder), config, 256)
        pathlib.Path(folder, "pid").write_text(str(os.getpid()))
"""
ALONE = """
import asyncio
asyncio.new_event_loop().run_until_complete((owner := Owner()).start())
time.sleep(600)
"""
ON_RAY = """
from actors.runtime.cluster import connect
with connect():
    import ray
    ray.get((owner := ray.remote(Owner).remote()).start.remote())
    time.sleep(600)
"""


@pytest.fixture
def environment(request, tmp_path):
    """The variables by which a driver finds the user's Ray, if the test is to have one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path must be short.
        variables = os.environ | {"RAY_TMPDIR": short, "TMPDIR": short, "RAY_AUTH_MODE": "disabled"}
        variables.pop("RAY_ADDRESS", None)
        if request.param != "the user's Ray":
            yield variables
            return
        port, log = free_port(), tmp_path / "ray.log"
        command = [*RAY, "start", "--head", "--block", f"--port={port}", "--include-dashboard=false"]
        with running(command, log, variables | USERS_RAY):
            eventually(lambda: "Ray runtime started" in log.read_text(), "Ray")
            yield variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}


@pytest.mark.parametrize(
    ("script", "environment", "parallel"),
    [(ALONE, "no Ray", 2), (ON_RAY, "the user's Ray", 1)],
    ids=["no Ray", "the user's Ray"],
    indirect=["environment"],
)
def test_an_engine_whose_owner_is_killed_leaves_no_process(script, environment, parallel, tmp_path):
    folder, log = save_tiny_model(tmp_path, **SHAPE), tmp_path / "driver.log"
    with running([sys.executable, "-c", OWNER + script, folder, str(parallel)], log, environment):
        owner = psutil.Process(int(eventually((tmp_path / "pid").read_text, f"an engine (see {log})", 200)))
        started = owner.children(recursive=True)
        try:
            assert any("EngineCore" in each.cmdline()[0] for each in started)
            owner.kill()
            eventually(lambda: not any(map(is_alive, started)), "its processes to end", 20)
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
