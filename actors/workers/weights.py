"""The weight store: owns published weights, so that they outlive the learner that made them."""

import asyncio
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import ray

from actors.runtime.handles import put
from actors.runtime.waiting import wait_until
from raypipe.protocols.engine import NO_WEIGHTS, Probe

_MAX_PINNED = 2


@dataclass
class Version:
    """One version of the weights, in the object store."""

    number: int
    buckets: list[ray.ObjectRef]
    probe: Probe | None


class WeightStore:
    """An actor that keeps the newest weights, and the versions pinned for evaluation.

    Ray frees any other version once nothing is reading it.
    """

    def __init__(self) -> None:
        self._arriving: dict[int, dict[int, ray.ObjectRef]] = {}
        self._commits: Counter[int] = Counter()
        self._versions: dict[int, Version] = {}
        # The generators that stay at each pinned version to evaluate it. None stands for all.
        self._pinned: dict[int, Collection[str] | None] = {}
        self._max_pinned: float = _MAX_PINNED
        self._newest = NO_WEIGHTS
        self._changed = asyncio.Condition()

    async def add_bucket(self, version: int, position: int, bucket: Any) -> None:
        self._arriving.setdefault(version, {})[position] = put(bucket)

    async def add_references(self, version: int, buckets: list[ray.ObjectRef]) -> None:
        """Take all the buckets of a version, which its learner owns."""
        self._arriving[version] = dict(enumerate(buckets))

    async def commit(self, version: int, probe: Probe | None, ranks: int = 1) -> None:
        """Mark one rank's share of a version as complete, and wait until every rank's is.

        A version older than the newest must have been pinned first.
        """
        self._commits[version] += 1
        if self._commits[version] == ranks:
            del self._commits[version]
            buckets = [bucket for _, bucket in sorted(self._arriving.pop(version).items())]
            self._versions[version] = Version(version, buckets, probe)
            self._newest = max(version, self._newest)
            await self._free()
        await wait_until(self._changed, lambda: version not in self._commits)

    async def pin(self, version: int) -> None:
        """Keep a version until `unpin`. Wait while evaluation is behind, so that pins cannot pile up."""
        await wait_until(self._changed, lambda: len(self._pinned) < self._max_pinned)
        self._pinned[version] = None

    async def reserve(self, version: int, generators: Collection[str]) -> None:
        """Make only these generators stay at a pinned version. The others go on to newer weights."""
        if version in self._pinned:
            self._pinned[version] = generators
            await self._free()

    async def stop_waiting(self) -> None:
        """Lift the limit on pins: the run is stopping, and its last checkpoint will hold them."""
        self._max_pinned = float("inf")
        await self._free()

    async def pinned(self) -> list[Version]:
        return [self._versions[version] for version in self._pinned if version in self._versions]

    async def unpin(self, version: int) -> None:
        self._pinned.pop(version, None)
        await self._free()

    async def next_version(self, generator: str, held: int, seconds: float) -> Version | None:
        """Wait for the version that a generator should load after `held`, or return None if none comes.

        That is the newest, but a generator does not pass a pinned version that it is to evaluate.
        """

        def target() -> int:
            stops = (n for n, staying in self._pinned.items() if staying is None or generator in staying)
            return min((n for n in stops if n >= held and n in self._versions), default=self._newest)

        if await wait_until(self._changed, lambda: target() > held, seconds):
            return self._versions[target()]
        return None

    async def get(self, version: int | None = None) -> Version:
        """Return a pinned version, or by default the newest."""
        version = self._newest if version is None else version
        if version not in self._versions:
            raise LookupError(f"The store holds no weights of version {version}.")
        return self._versions[version]

    async def _free(self) -> None:
        """Forget the versions that nothing needs, and wake the waiting calls."""
        for version in list(self._versions):
            if version < self._newest and version not in self._pinned:
                del self._versions[version]
        async with self._changed:
            self._changed.notify_all()
