"""Sharing of a machine's CPU cores among the processes of a run that are currently computing."""

import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")

_LOOK_EVERY_S = 0.02
_LINGER_S = 0.15  # How long a process counts as busy after a layer, since it will probably run another.
_MAX_HOLD_S = 3600
_MEASURE_EVERY_S = 1.0  # how often other programs' use of the cores is measured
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
    the cores. Each process has a marker file in `folder`, which holds its process id, and whose modification
    time says until when it is busy.
    """

    def __init__(self, folder: Path, name: str, cores: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._marker, self._cores = folder / name, cores
        self._checked_at, self._is_held = -math.inf, False
        self._marker.write_text(str(os.getpid()))  # One that is there is of a process that has died.
        self._measured_at, self._other_seconds = time.monotonic(), _seconds_of_others(folder)
        self._other_cores = 0.0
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
            if (threads := max(1, self._free_cores() // (1 + others))) != torch.get_num_threads():
                torch.set_num_threads(threads)

    def _free_cores(self) -> int:
        """Return the cores that other programs have left lately.

        OpenMP's threads spin while they wait for each other, so one that shares its core stalls them all.
        """
        if (elapsed := time.monotonic() - self._measured_at) >= _MEASURE_EVERY_S:
            before, self._other_seconds = self._other_seconds, _seconds_of_others(self._marker.parent)
            self._measured_at += elapsed
            self._other_cores = (self._other_seconds - before) / elapsed
        # In a container, the measure is of the whole host, whose other cores take that work first.
        return min(self._cores, int(max(self._cores, os.cpu_count() or 1) - self._other_cores + _TOLERANCE))

    def _mark_busy(self, seconds: float) -> None:
        with suppress(OSError):
            if not self._marker.exists():
                self._marker.write_text(str(os.getpid()))
            os.utime(self._marker, (until := time.time() + seconds, until))


def _seconds_of_others(folder: Path) -> float:
    """Return the processor time that the machine has spent on anything but the processes marked in `folder`.

    The count of runnable threads would be simpler, but it is too high while Ray's daemons wake and sleep.
    """
    machine = psutil.cpu_times()
    seconds: float = machine.user + machine.nice + machine.system
    for marker in folder.iterdir():
        with suppress(OSError, ValueError, psutil.Error):
            seconds -= sum(psutil.Process(int(marker.read_text())).cpu_times()[:2])
    return seconds
