"""Reading an index from network storage before it is served."""

import asyncio
import os
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from raypipe.config.search import Bm25Config, ToolsConfig
from raypipe.data.records import to_json_lines
from raypipe.services.retrieval import read_ahead as module
from raypipe.services.retrieval.read_ahead import read_ahead
from raypipe.services.retrieval.service import IndexService


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Make `tmp_path/nfs` pass for a network mount, and return what is read of each file, by its offset."""
    mounts = {"/": "ext4", f"{tmp_path}/nfs": "nfs4", f"{tmp_path}/nfs/local": "xfs"}
    listed = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    (tmp_path / "nfs/local").mkdir(parents=True)
    parts, pread = defaultdict(dict), os.pread

    def recording(file, size, start):
        parts[Path(f"/proc/self/fd/{file}").readlink()][start] = part = pread(file, size, start)
        return part

    monkeypatch.setattr(os, "pread", recording)
    monkeypatch.setattr(module, "_PART_BYTES", 16)
    return parts


def test_a_served_index_is_read_whole(read, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPIPE_HOME", f"{tmp_path}/nfs")
    rows = [{"id": word, "title": "", "text": word} for word in ("cat", "dog")]
    (tmp_path / "corpus.jsonl").write_bytes(to_json_lines(rows))
    search = IndexService(Bm25Config(), ToolsConfig(), f"{tmp_path}/corpus.jsonl", None).start()

    assert [hit.passage.id for hit in asyncio.run(search("dog"))] == ["dog"]
    joined = {file: b"".join(part for _, part in sorted(parts.items())) for file, parts in read.items()}
    assert joined == {file: file.read_bytes() for file in tmp_path.glob("nfs/indexes/*/*")}
    assert "passages.arrow" in {file.name for file in joined}


def test_only_network_files_that_fit_in_memory_are_read(read, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    sizes = {"disk": 1, "nfs/local/disk": 1, "nfs/vectors": 60, "nfs/large": 60, "nfs/small": 40}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(bytes(size))
    (tmp_path / "link").symlink_to(tmp_path / "nfs/vectors")
    read_ahead(tmp_path / name for name in ("disk", "nfs/local/disk", "link", "nfs/large", "nfs/small"))
    assert [file.name for file in read] == ["vectors", "small"]
