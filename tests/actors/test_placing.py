import asyncio
from types import SimpleNamespace

import pytest

from actors.driver.job import Job


@pytest.mark.parametrize(
    ("goes_first", "order"), [(True, ["learner", "others"]), (False, ["others", "learner"])]
)
def test_other_roles_wait_for_a_slow_learner_only_where_they_could_take_its_node(goes_first, order):
    job, seen = SimpleNamespace(layout=SimpleNamespace(learner_goes_first=goes_first)), []

    async def place():
        for _ in range(5):
            await asyncio.sleep(0)
        seen.append("learner")

    async def start_others():
        seen.append("others")

    asyncio.run(Job.after_learner(job, place(), start_others))
    assert seen == order
