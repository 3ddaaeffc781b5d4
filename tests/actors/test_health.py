"""Telling a busy actor from a frozen one, on Ray."""

import asyncio
import io
import os
import signal
from types import SimpleNamespace

import pytest

from actors.driver.ray_job import RayJob
from actors.driver.roles import Roles
from actors.runtime.health import until_up, watch
from raypipe.config.loading import load_recipe
from raypipe.reporting.display import Display
from raypipe.util.concurrency import first_of
from raypipe.util.errors import Lost


@pytest.mark.launch
def test_a_role_with_thousands_of_waiting_calls_is_not_silent_and_a_frozen_one_is(cluster, model_folder):
    class Busy:
        def __init__(self):
            self.waiting = 0

        async def work(self):
            self.waiting += 1
            await asyncio.Event().wait()

        async def count(self):
            return self.waiting

        async def pid(self):
            return os.getpid()

    async def scenario():
        recipe = load_recipe("quickstart", [f"model.name={model_folder}"])
        job = RayJob(SimpleNamespace(recipe=recipe, train=[]), "busy", Display(io.StringIO(), 1), False)
        with Roles(job) as roles:
            actor = roles.start("tool", Busy, restarts=True)
            await until_up(actor)
            for _ in range(3000):  # By default Ray runs 1,000 calls at once.
                actor.work.remote()
            counting = actor.count.remote()
            await first_of(counting, watch("tool", actor, 30))
            assert await counting == 3000
            os.kill(pid := await actor.pid.remote(), signal.SIGSTOP)
            try:
                with pytest.raises(Lost, match="tool was silent"):
                    await watch("tool", actor, 1)
            finally:
                os.kill(pid, signal.SIGCONT)

    asyncio.run(asyncio.wait_for(scenario(), 120))
