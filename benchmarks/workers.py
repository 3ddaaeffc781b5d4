"""Trains a study's runs as jobs in one process each, and stops each when its metrics say so."""

import atexit
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

from actors.driver.run import run_recipe
from raypipe.config.recipe import Recipe

Row = dict[str, Any]


def train_until(recipe: Recipe, result_of: Callable[[list[Row]], Row | None]) -> Row:
    """Train until `result_of` returns something for the lines of metrics so far, and return that."""
    file, found, has_ended = Path(str(recipe.run.dir), "metrics.jsonl"), Row(), threading.Event()

    def watch() -> None:
        while not (found or has_ended.wait(0.25)):
            whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
            found.update(result_of(list(map(json.loads, whole_lines))) or {})
        if found:
            signal.raise_signal(signal.SIGTERM)  # The run saves a checkpoint and leaves.

    threading.Thread(target=watch).start()
    try:
        run_recipe(recipe, in_process=True)
    except KeyboardInterrupt:
        if not found:
            raise
    finally:
        has_ended.set()
    if not found:
        raise RuntimeError(f"The run in {recipe.run.dir} ended before it had a result.")
    return found


class Workers:
    """Processes with a core each. They call `work` on the names of runs, and a file keeps the results."""

    def __init__(self, work: Callable[[str], Row], file: Path, jobs: int, is_large: bool = False) -> None:
        """A job does not give all its memory back, so with `is_large` each run gets a new process."""
        self._work, self._file = work, file
        file.touch()
        self._known = {row.pop("run"): row for row in map(json.loads, file.read_text().splitlines())}
        context = multiprocessing.get_context("spawn")
        cores = context.SimpleQueue()
        for core in itertools.islice(itertools.cycle(os.sched_getaffinity(0)), jobs):
            cores.put(core)
        self._pool = ProcessPoolExecutor(
            jobs, context, _start, (cores,), max_tasks_per_child=is_large or None
        )

    def results(self, names: Iterable[str]) -> list[Row]:
        """Return each run's result, from the file if it is there."""
        names = list(names)
        running = {self._pool.submit(self._work, name): name for name in names if name not in self._known}
        try:
            for future in as_completed(running):
                self._known[name := running[future]] = future.result()
                with self._file.open("a") as file:
                    print(json.dumps({"run": name} | self._known[name]), file=file)
                print(name, self._known[name], file=sys.stderr)
        finally:
            for future in running:
                future.cancel()
        return [self._known[name] for name in names]


def _start(cores: "SimpleQueue[int]") -> None:
    os.sched_setaffinity(0, {core := cores.get()})
    atexit.register(cores.put, core)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Hundreds of runs would each show their progress.
