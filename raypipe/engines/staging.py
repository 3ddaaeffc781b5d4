"""Stages a version of the weights in memory files, which the generators of one node share.

A memory file needs no room in /dev/shm, and ends with the last process that has it open, even a killed one.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import torch
from filelock import AsyncFileLock
from torch import Tensor

from raypipe.protocols.engine import Buckets


@asynccontextmanager
async def staged(buckets: Buckets, index: Path, version: int) -> AsyncIterator[list[str]]:
    """Yield the path of a file for each bucket, which any of this user's processes can `load_staged`.

    All that use one `index` must mean the same weights by a version. If one of them has that version staged
    now, its files are used, and `buckets` is not read.
    """
    name = f"{index.name}-{version}"
    with ExitStack() as opened:
        async with AsyncFileLock(f"{index}.lock"):
            if not (paths := _borrow(index, name, opened)):
                async for bucket in buckets:
                    paths.append(_path(os.memfd_create(f"{name}-{len(paths)}"), opened))
                    await asyncio.to_thread(torch.save, dict(bucket), paths[-1])
            index.write_text("\n".join(paths))
        yield paths


def load_staged(path: str) -> dict[str, Tensor]:
    """Map a staged file's tensors, without copying them."""
    return torch.load(path, mmap=True, weights_only=True)


def _borrow(index: Path, name: str, opened: ExitStack) -> list[str]:
    """Open the files that the index lists, or return none unless all are still open and of this version."""
    with ExitStack() as borrowed, suppress(OSError):
        paths = [_path(os.open(path, os.O_PATH), borrowed) for path in index.read_text().split()]
        # A descriptor's number may since have been given to another file.
        if all(str(Path(path).readlink()) == f"/memfd:{name}-{n} (deleted)" for n, path in enumerate(paths)):
            opened.enter_context(borrowed.pop_all())
            return paths
    return []


def _path(descriptor: int, opened: ExitStack) -> str:
    opened.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
