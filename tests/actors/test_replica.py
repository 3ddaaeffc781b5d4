import asyncio
import os
import signal
from contextlib import suppress

import pytest
import ray
from ray import serve

from actors.runtime.host import Host
from actors.serve.client import ServeClient
from actors.serve.deployment import deploy
from actors.serve.replica import service_application
from raypipe.config.roles import LlmJudgeConfig
from raypipe.launch.layout import Role
from raypipe.protocols.judge import Case
from raypipe.services.judging.service import JudgeService
from raypipe.util.errors import Unscored
from tests.judge_server import completion, judge_server


@pytest.mark.launch
def test_a_service_that_cannot_be_pickled_once_started_is_served_and_its_outage_arrives_as_itself(cluster):
    async def ask(client):
        with pytest.raises(Unscored, match="answered 500"):
            await client(Case("Who?", ("a",), "down"))
        return await client(Case("Who?", ("a",), "b"))

    host = ray.remote(Host).options(num_cpus=0).remote()
    with judge_server(lambda answer: (500, {}, {}) if answer == "down" else completion("Correct")) as server:
        service = JudgeService(LlmJudgeConfig(model="m", url=server.url, attempts=1))
        deploy(
            [service_application("judge", service, Role("LLM judge", 1, 1, 0, 0), 60, host)], silence_s=300
        )
        try:
            assert asyncio.run(ask(ServeClient("judge", "LLM judge", 60))) is True
        finally:
            serve.delete("judge")


@pytest.mark.launch
def test_a_replica_that_dies_while_it_starts_is_started_again(cluster, tmp_path):
    """Otherwise the loss of a node, while it loads an index, would end the run."""

    class DiesOnce(JudgeService):
        def start(self):
            with suppress(FileExistsError):
                (tmp_path / "died").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            return super().start()

    host = ray.remote(Host).options(num_cpus=0).remote()
    with judge_server(lambda _: completion("Correct")) as server:
        service = DiesOnce(LlmJudgeConfig(model="m", url=server.url, cache=False))
        deploy(
            [service_application("judge", service, Role("LLM judge", 1, 1, 0, 0), 60, host)], silence_s=300
        )
        try:
            assert asyncio.run(ServeClient("judge", "LLM judge", 60)(Case("Who?", ("a",), "b"))) is True
        finally:
            serve.delete("judge")
    assert (tmp_path / "died").exists()
