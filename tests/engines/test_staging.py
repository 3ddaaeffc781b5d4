import asyncio
import os
from pathlib import Path

import torch

from raypipe.engines.staging import load_staged, staged


class Source:
    """The buckets of any version, whose values are that version. It records which were read."""

    def __init__(self):
        self.read = []

    async def buckets(self, version):
        self.read.append(version)
        for name in "ab":
            yield {name: torch.full((3,), version, dtype=torch.bfloat16)}


def values(paths):
    return {name: tensor.tolist() for path in paths for name, tensor in load_staged(path).items()}


def test_engines_that_stage_one_version_at_once_share_one_copy_which_outlives_its_maker(tmp_path):
    source = Source()

    async def engine(has_left, waits_for):
        async with staged(source.buckets(7), tmp_path / "index", 7) as paths:
            await waits_for.wait()
            found = values(paths), [Path(path).stat().st_ino for path in paths]
        has_left.set()
        return found

    async def both():
        maker_has_left, later = asyncio.Event(), asyncio.Event()
        maker = asyncio.create_task(engine(maker_has_left, later))
        while not (tmp_path / "index").exists():
            await asyncio.sleep(0.01)
        before = (tmp_path / "index").read_text()
        borrower = asyncio.create_task(engine(asyncio.Event(), maker_has_left))
        while (tmp_path / "index").read_text() == before:
            await asyncio.sleep(0.01)
        later.set()
        return await maker, await borrower

    first, second = asyncio.run(both())
    assert (first, first[0], source.read) == (second, {"a": [7] * 3, "b": [7] * 3}, [7])


def test_files_that_are_closed_or_of_another_version_are_never_borrowed_and_none_is_left_open(tmp_path):
    source, index = Source(), tmp_path / "index"

    async def stage():
        async with staged(source.buckets(1), index, 1) as paths:
            stale = index.read_text()
        async with staged(source.buckets(1), index, 1), staged(source.buckets(2), index, 2) as paths:
            assert values(paths)["a"] == [2] * 3
        async with staged(source.buckets(3), index, 3):
            index.write_text(stale)  # Its descriptors' numbers now belong to version 3.
            async with staged(source.buckets(1), index, 1) as paths:
                assert values(paths)["a"] == [1] * 3

    asyncio.run(stage())
    assert source.read == [1, 1, 2, 3, 1]
    assert not [
        each for each in Path(f"/proc/{os.getpid()}/fd").iterdir() if "memfd:index" in str(each.resolve())
    ]
