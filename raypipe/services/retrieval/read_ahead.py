"""Reading an index from network storage into the page cache, with many requests at once."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "cifs", "smb", "ceph", "gpfs", "beegfs", "weka", "fuse.")
_THREADS = 32
_PART_BYTES = 8 << 20


def read_ahead(files: Iterable[Path]) -> None:
    """Read those of the files that are on network storage, in order, as far as they fit in free memory.

    A mapped file is otherwise fetched as each page is touched, one round trip after another.
    """
    room = psutil.virtual_memory().available
    for path in filter(_is_on_network, files):
        if (size := path.stat().st_size) <= room:
            room -= size
            with path.open("rb") as file, ThreadPoolExecutor(_THREADS) as threads:
                list(threads.map(partial(_read_part, file.fileno()), range(0, size, _PART_BYTES)))


def _read_part(file: int, start: int) -> None:
    os.pread(file, _PART_BYTES, start)


def _is_on_network(path: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[folder] for folder in path.resolve().parents if folder in kinds), "")
    return kind.startswith(_NETWORK_FILE_SYSTEMS)
