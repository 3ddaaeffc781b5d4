"""`raypipe view` on a run of 100,000 trees, against one of 1,200.

The ratio is of their seconds. A group has two trees and 6,400 tokens.
"""

import asyncio
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import simulated
from sides import begin, in_turn, parser, report
from study import raypipe

from raypipe.config.loading import load_recipe
from raypipe.store.directory import RunDirectory, trees_file
from raypipe.tree import Group
from raypipe.tree_arrow import to_table


def write_run(folder: Path, steps: int, size: int) -> None:
    directory, recipe = RunDirectory(str(folder)), load_recipe("two-hops", [f"flow.groups_per_step={size}"])
    directory.write_config(recipe)
    directory.write_tokenizer(recipe.model)
    directory.write_summary({"format": 1, "job": "train", "status": "finished", "steps": steps})
    directory.write_metrics({"step": step, "rollout/groups": size} for step in range(1, steps + 1))
    table = to_table(replace(group, id=number) for number, group in enumerate(groups[:size]))
    (folder / "trees").mkdir()
    for step in range(1, steps + 1):
        stamped = table.set_column(0, "step", pa.repeat(step, len(table)))
        pq.write_table(stamped, folder / trees_file(step), compression="zstd")


def view(folder: Path) -> float:
    started = time.monotonic()
    raypipe("view", folder, "--json")
    return time.monotonic() - started


if __name__ == "__main__":
    given, simulated.GROUP_S = begin(parser(__doc__), preloads=False), 0
    agent, grow = SimpleNamespace(engine=SimpleNamespace(version=0)), simulated.SleepingExpansion().grow
    groups = [Group(0, "made up", "0", 0, asyncio.run(grow(agent, None, seed))) for seed in range(500)]
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_run(small, 60, 10)
        write_run(large, 10 if given.quick else 100, 500)
        timed = in_turn({"small": lambda _: view(small), "large": lambda _: view(large)}, given.rounds)
        megabytes = (large / "report.html").stat().st_size / 1e6
    seconds = {name: median(values) for name, values in timed.items()}
    report(given, seconds["large"] / seconds["small"], seconds=seconds, megabytes=megabytes)
