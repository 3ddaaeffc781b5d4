"""Takes snapshots of a learner's weights and state, and sends and stores them while training goes on."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from actors.runtime.waiting import get_within
from actors.workers.events import Event, LearnerLinks, Pinned, Saved
from actors.workers.weight_transfer import publish, put_buckets, read, send_share
from actors.workers.weights import Version
from raypipe.launch.trained import probes_state, stored_probe
from raypipe.learning.learner import Learner
from raypipe.models.buckets import snapshot
from raypipe.protocols.engine import Probe
from raypipe.store.checkpoints import Checkpoint, state_file, write_share
from raypipe.store.directory import RunDirectory, to_parquet
from raypipe.tree_arrow import from_streams

T = TypeVar("T")


@dataclass(frozen=True)
class _Flow:
    """What a checkpoint holds besides the learner's own state."""

    state: dict[str, Any]
    ready: list[bytes]  # the groups that wait to be trained
    unevaluated: list[Version]


class Publisher:
    """One rank's two background threads: one publishes weights and reports, and one writes checkpoints.

    Each thread holds at most one snapshot, so a call first waits for the one before. The threads make no
    collective calls: the ranks' weights meet in the store, and their checksums at the driver.
    """

    def __init__(
        self,
        learner: Learner,
        probe_ids: list[int],
        links: LearnerLinks,
        timeout_s: float,
        owns_weights: bool = False,
    ) -> None:
        """`owns_weights` saves copying each version twice, for a lone rank that outlives its work."""
        self._owns_weights = owns_weights
        self._learner, self._probe_ids, self._links, self._timeout_s = learner, probe_ids, links, timeout_s
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._checkpoints = RunDirectory(links.directory).checkpoints
        self._sender, self._writer = _Background(), _Background()
        self._probe: Probe | None = None  # of the weights that were last published

    def publish(self, version: int, is_pinned: bool = False) -> None:
        """Snapshot this rank's share of the weights, and send it in the background."""
        self._sender.wait()
        self.check()
        self._probe = self._learner.probe(self._probe_ids)
        weights = self._learner.weights()
        buckets = put_buckets(weights) if self._owns_weights else snapshot(weights, self._rank, self._ranks)
        self._sender.submit(self._send, version, buckets, self._probe, is_pinned)

    def report(self, make_event: Callable[[], Event]) -> None:
        """On rank 0, make an event and send it to the driver, once the weights are published."""
        if self._rank == 0:
            self._sender.submit(lambda: self._tell(make_event()))

    def pin(self, version: int) -> None:
        """Pin a version that is already published."""
        if self._rank == 0:
            self._sender.submit(self._pin, version)

    def republish(self, checkpoint: Checkpoint, due: Callable[[int], Sequence[str]]) -> None:
        """Publish the earlier weights that a checkpoint holds, for evaluation on the splits that were due."""
        for step, weights in checkpoint.unevaluated().items() if self._rank == 0 else ():
            self._pin(step)
            publish(self._links.store, step, weights, self._timeout_s, stored_probe(checkpoint, step))
            self._tell(Pinned(step, due(step)))

    def checkpoint(self, step: int, is_last: bool = False) -> None:
        """Snapshot this rank's share of the state, and write it in the background."""
        self._writer.wait()
        tensors = self._learner.optimizer.snapshot_state(is_last)
        flow = self._snapshot_flow(step) if self._rank == 0 else None
        self._writer.submit(self._write, step, tensors, flow, self._sender.last)

    def check(self) -> None:
        """Raise the error of any background work that has failed."""
        for background in (self._sender, self._writer):
            if background.last.done():
                background.wait()

    def wait(self) -> None:
        """Wait for all the background work, and raise any error of it."""
        wait([self._sender.last, self._writer.last])
        self.check()

    def _send(self, version: int, buckets: list[Any], probe: Probe, is_pinned: bool) -> None:
        store = self._links.store
        if self._owns_weights:
            self._get(
                f"the store to take weights {version}",
                store.add_references.remote(version, [*_emptying(buckets)]),
            )
        else:
            send_share(store, version, _emptying(buckets), self._timeout_s, self._rank, self._ranks)
        if is_pinned and self._rank == 0:
            self._pin(version)  # Before the commit, so that no generator can pass this version.
        self._get(f"all ranks to publish weights {version}", store.commit.remote(version, probe, self._ranks))

    def _snapshot_flow(self, step: int) -> _Flow:
        # Read the pins first: a version that is no longer pinned has already sent its score to the queue.
        pinned = self._get("the weight store", self._links.store.pinned.remote())
        flow, ready = self._get("the queue", self._links.queue.snapshot.remote())
        probes = {each.number: each.probe for each in pinned} | {step: self._probe}
        return _Flow({"flow": flow} | probes_state(probes), ready, [v for v in pinned if v.number < step])

    def _write(
        self, step: int, tensors: list[tuple[str, Tensor]], flow: _Flow | None, reported: Future[None]
    ) -> None:
        files, earlier = {}, {}
        if flow:
            files = state_file(flow.state) | {"ready.parquet": to_parquet(from_streams(flow.ready))}
            earlier = {each.number: read(each.buckets, self._timeout_s) for each in flow.unevaluated}
        checksums = write_share(
            self._checkpoints, step, _emptying(tensors), earlier, files, self._rank, self._ranks
        )
        reported.result()  # A resume must not find the weights of a step that the metrics lack.
        self._tell(Saved(step, checksums))

    def _pin(self, version: int) -> None:
        self._get("earlier evaluations to end", self._links.store.pin.remote(version))

    def _tell(self, event: Event) -> None:
        self._get("the queue", self._links.queue.tell.remote(event))

    def _get(self, what: str, refs: Any) -> Any:
        return get_within(self._timeout_s, what, refs)


class _Background:
    """A thread that does its work in order. After a failure, all later work fails with the same error."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self.last: Future[None] = self._thread.submit(lambda: None)

    def submit(self, work: Callable[..., None], *arguments: Any) -> None:
        def run(before: Future[None]) -> None:
            before.result()
            work(*arguments)

        self.last = self._thread.submit(run, self.last)

    def wait(self) -> None:
        self.last.result()


def _emptying(values: list[T]) -> Iterator[T]:
    """Yield the values in order, and remove each from the list, so that it is freed once it is used."""
    values.reverse()
    while values:
        yield values.pop()
