"""Weights to and from the store, as NumPy arrays, which Ray shares without copying."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

import ray
import torch
from ray.actor import ActorHandle
from torch import Tensor

from actors.runtime.waiting import get_within
from actors.workers.weights import WeightStore
from raypipe.models.buckets import in_buckets
from raypipe.protocols.engine import Probe

_BUCKETS_IN_FLIGHT = 4


def publish(
    store: ActorHandle[WeightStore],
    version: int,
    weights: Iterable[tuple[str, Tensor]],
    seconds: float,
    probe: Probe | None = None,
) -> None:
    """Send all the weights to the store from one process, and commit them as `version`."""
    send_share(store, version, in_buckets(weights), seconds)
    get_within(seconds, f"the store to take weights {version}", store.commit.remote(version, probe))


def send_share(
    store: ActorHandle[WeightStore],
    version: int,
    buckets: Iterable[Mapping[str, Tensor]],
    seconds: float,
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Send one rank's buckets of a version to the store, a few at a time."""
    what = f"the store to take weights {version}"
    calls: list[ray.ObjectRef] = []
    for number, bucket in enumerate(buckets):
        calls.append(store.add_bucket.remote(version, number * ranks + rank, _arrays(bucket)))
        if len(calls) == _BUCKETS_IN_FLIGHT:
            get_within(seconds, what, calls.pop(0))
    get_within(seconds, what, calls)


def put_buckets(weights: Iterable[tuple[str, Tensor]]) -> list[ray.ObjectRef]:
    """Copy the weights straight into this node's object store. They last only as long as this process."""
    return [ray.put(_arrays(bucket)) for bucket in in_buckets(weights)]


async def fetch(buckets: list[ray.ObjectRef], seconds: float) -> AsyncIterator[dict[str, Tensor]]:
    """Bring all the buckets to this node, and then yield each one's tensors by name.

    The tensors are views of the node's object store, so its generators share one copy.
    """
    for arrays in await asyncio.to_thread(get_within, seconds, "the buckets of the weights", buckets):
        yield _tensors(arrays)


def read(buckets: list[ray.ObjectRef], seconds: float) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the tensor of each weight, blocking for one bucket at a time."""
    for bucket in buckets:
        yield from _tensors(get_within(seconds, "a bucket of weights", bucket)).items()


def _arrays(bucket: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the tensors as NumPy arrays. NumPy has no bf16, so those bits travel as int16."""
    return {
        name: (t.view(torch.int16) if t.dtype == torch.bfloat16 else t).numpy() for name, t in bucket.items()
    }


def _tensors(arrays: dict[str, Any]) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # The arrays are read-only, and are only read.
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: t.view(torch.bfloat16) if t.dtype == torch.int16 else t for name, t in tensors.items()}
