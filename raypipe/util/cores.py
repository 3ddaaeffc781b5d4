"""Sharing of a machine's CPU cores among the processes of a run that are currently computing."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")

_LOOK_EVERY_S = 0.02
_LINGER_S = 0.15  # How long a process counts as busy after a layer, since it will probably run another.
_MAX_HOLD_S = 3600
_SMOOTHING = 0.05  # the weight of each new count of other programs' threads
_TOLERANCE = 0.5  # They may use this much of a core that we also use.


def run_in_temporary_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that then exits, and return its result.

    Use this for torch work in a process whose main work is in another thread. Each thread that computes keeps
    a pool of OpenMP threads for as long as it lives. Once those outnumber the cores, they all sleep between
    operations, and a pass of a small model takes over twice as long.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class CoreShare:
    """A process's share of the cores: torch's thread count, divided among the busy processes.

    With fixed shares, half the cores idle whenever one role waits. With no shares, the threads compete for
    the cores. Each process has a marker file in `folder`, whose modification time says until when it is busy.
    """

    def __init__(self, folder: Path, name: str, cores: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._marker, self._cores = folder / name, cores
        self._checked_at, self._is_held = -math.inf, False
        self._other_threads = 0.0
        self._mark_busy(0)

    def follow(self, model: torch.nn.Module) -> None:
        """Add hooks to `model` that update the thread count before each layer, forward and backward."""
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.register_forward_pre_hook(self._before_layer)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Mark this process as busy for the whole block, for work that is not all in model layers."""
        self._is_held = True
        self._mark_busy(_MAX_HOLD_S)
        self._take_share()
        try:
            yield
        finally:
            self._is_held = False
            self._mark_busy(0)

    def _before_layer(self, _: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        self._take_share()
        if inputs and inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: self._take_share())

    def _take_share(self) -> None:
        if time.monotonic() - self._checked_at < _LOOK_EVERY_S:
            return
        self._checked_at, now = time.monotonic(), time.time()
        if not self._is_held:
            self._mark_busy(_LINGER_S)
        with suppress(OSError):  # The system may have cleaned up the temporary folder.
            others = sum(
                each.stat().st_mtime > now for each in self._marker.parent.iterdir() if each != self._marker
            )
            if (threads := max(1, self._free_cores(1 + others) // (1 + others))) != torch.get_num_threads():
                torch.set_num_threads(threads)

    def _free_cores(self, busy: int) -> int:
        """Return the cores that other programs have left lately, given how many of our processes are busy.

        OpenMP's threads spin while they wait for each other, so one that shares its core stalls them all.
        """
        others = max(0, _runnable_threads() - busy * torch.get_num_threads())
        self._other_threads += _SMOOTHING * (others - self._other_threads)
        # In a container, the count is of the whole host, whose other cores take them first.
        return min(self._cores, int(max(self._cores, os.cpu_count() or 1) - self._other_threads + _TOLERANCE))

    def _mark_busy(self, seconds: float) -> None:
        with suppress(OSError):
            self._marker.touch()
            os.utime(self._marker, (until := time.time() + seconds, until))


def _runnable_threads() -> int:
    """Return how many threads of the whole machine are running or ready to, or 0 if the system cannot say."""
    with suppress(OSError):
        return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return 0
