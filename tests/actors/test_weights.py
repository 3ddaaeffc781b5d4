import asyncio
import time

import pytest
import ray
import torch
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from actors.runtime.waiting import get_within
from actors.workers.weight_transfer import fetch, publish
from actors.workers.weights import WeightStore
from raypipe.util.errors import RunError

pytestmark = [pytest.mark.launch, pytest.mark.usefixtures("cluster")]

MEGABYTE = 1 << 20


@pytest.fixture
def store():
    actor = ray.remote(WeightStore).options(num_cpus=0).remote()
    yield actor
    ray.kill(actor)


def weights(version):
    return {"a": torch.full((MEGABYTE,), version, dtype=torch.bfloat16), "b": torch.tensor([version / 3])}


def pull(store, version=None):
    async def collect():
        buckets = (await store.get.remote(version)).buckets
        return {name: value.clone() async for bucket in fetch(buckets, 60) for name, value in bucket.items()}

    return asyncio.run(collect())


def object_store():
    return get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats


def test_two_hundred_versions_take_the_room_of_two(store):
    """Old versions that were never freed would fill Ray's object store."""
    before = object_store().object_store_bytes_used
    for version in range(200):
        publish(store, version, weights(version).items(), 60)
        if version == 5:
            ray.get(store.pin.remote(version))
    torch.testing.assert_close(pull(store), weights(199), rtol=0, atol=0)
    torch.testing.assert_close(pull(store, 5), weights(5), rtol=0, atol=0)
    deadline = time.monotonic() + 60  # Ray frees objects in the background.
    while (
        used := object_store().object_store_bytes_used - before
    ) > 5 * MEGABYTE and time.monotonic() < deadline:
        time.sleep(0.2)
    assert used <= 5 * MEGABYTE
    assert object_store().spilled_bytes_total == 0


def test_pinned_versions_cannot_pile_up(store):
    ray.get([store.pin.remote(0), store.pin.remote(1)])
    third = store.pin.remote(2)
    with pytest.raises(RunError, match=r"Waited 0.5 s for room to pin"):
        get_within(0.5, "room to pin", third)
    store.unpin.remote(0)
    assert ray.get(third, timeout=60) is None
