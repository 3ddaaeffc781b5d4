"""Hashes that tell whether two runs had the same inputs."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from raypipe.util.storage import Folder, home, open_bytes, resolve

_MIN_REMEMBERED_BYTES = 64 << 20
# A file's times are coarse, and come from its server's clock. So a second change soon after one may not show.
_SETTLED_S = 60


class _Stamp(NamedTuple):
    """What tells one version of a file from another, without reading it."""

    location: str
    size: int
    changed_ns: int
    modified_ns: int = 0
    inode: int = 0


def of_value(value: object, digits: int = 16) -> str:
    """Return the first `digits` hex digits of the SHA-256 of `value` as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]


def of_files(locations: Iterable[str]) -> str:
    """Return the SHA-256 of the files' concatenated contents.

    That of large files is kept in `$RAYPIPE_HOME/hashes`, and they are read again only once they change.
    """
    locations = list(locations)
    stamps = _settled_stamps(locations)
    if sum(each.size for each in stamps) < _MIN_REMEMBERED_BYTES:
        return _read_and_hash(locations)
    kept, name = Folder(str(home() / "hashes")), of_value(stamps, digits=64)
    with suppress(OSError, ValueError):
        if len(known := bytes.fromhex(kept.read(name).decode())) == hashlib.sha256().digest_size:
            return known.hex()
    digest = _read_and_hash(locations)
    if _settled_stamps(locations) == stamps:
        with suppress(OSError):  # A home that cannot be written to costs only time.
            kept.write(name, digest.encode())
    return digest


def of_model(folder: Path) -> str:
    """Return the SHA-256 of a model's safetensors files."""
    return of_files(map(str, sorted(folder.glob("*.safetensors"))))


def _read_and_hash(locations: list[str]) -> str:
    digest = hashlib.sha256()
    for location in locations:
        with open_bytes(location) as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()


def _settled_stamps(locations: list[str]) -> list[_Stamp]:
    """Return the files' stamps, or none if one of them is unreadable, has no time or has just changed."""
    try:
        stamps = [_stamp(each) for each in locations]
    except OSError:
        return []
    settled_ns = time.time_ns() - _SETTLED_S * 10**9
    return stamps if all(0 < each.changed_ns < settled_ns for each in stamps) else []


def _stamp(location: str) -> _Stamp:
    filesystem, path = resolve(location)
    if filesystem.type_name != "local":
        info = filesystem.get_file_info(path)
        return _Stamp(location, info.size or 0, info.mtime_ns or 0)
    # Opening a file makes NFS ask its server, where `stat` may answer from a cache.
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(file)
    finally:
        os.close(file)
    # A copy can set the time of modification back, but not that of the change.
    return _Stamp(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino)
