"""The remembered hashes of large files."""

import hashlib
import os
import time

import pytest

from raypipe.util import fingerprints
from raypipe.util.errors import InputError
from raypipe.util.fingerprints import of_files
from raypipe.util.storage import Folder, open_bytes
from tests.s3 import s3_folder


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """Count every file as large and settled, and return the list of those that are read."""
    opened = []
    monkeypatch.setenv("RAYPIPE_HOME", f"{tmp_path}/home")
    monkeypatch.setattr(fingerprints, "_MIN_REMEMBERED_BYTES", 1)
    monkeypatch.setattr(fingerprints, "_SETTLED_S", -5)
    monkeypatch.setattr(fingerprints, "open_bytes", lambda file: opened.append(file) or open_bytes(file))
    return opened


@pytest.fixture
def file(tmp_path):
    (tmp_path / "corpus").write_bytes(b"old")
    return tmp_path / "corpus"


def rewrite(file, content):
    """Change a file, but not its size, inode or time of modification, as `cp -p` may."""
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_files_are_read_once_for_each_order_and_again_after_any_change(reads, file, tmp_path):
    (tmp_path / "more").write_bytes(b"er")
    both = [str(file), f"{tmp_path}/more"]
    assert [of_files(both), of_files(both), len(reads)] == [sha256(b"older"), sha256(b"older"), 2]
    assert of_files(reversed(both)) == sha256(b"erold")
    rewrite(file, b"new")
    assert of_files(both) == sha256(b"newer")
    file.unlink()
    with pytest.raises(InputError, match="corpus does not exist"):
        of_files(both)


def test_a_file_that_has_just_changed_is_not_remembered(reads, file, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SETTLED_S", 3600)
    assert [of_files([str(file)]), of_files([str(file)]), len(reads)] == [sha256(b"old"), sha256(b"old"), 2]


@pytest.mark.parametrize("damage", [b"", b"0123", b"\xff" * 64])
def test_a_damaged_hash_is_computed_again(reads, file, tmp_path, damage):
    of_files([str(file)])
    (kept,) = (tmp_path / "home/hashes").iterdir()
    kept.write_bytes(damage)
    assert of_files([str(file)]) == kept.read_text() == sha256(b"old")


def test_a_home_that_cannot_be_written_to_is_no_error(reads, file, tmp_path):
    (tmp_path / "home").touch()
    assert of_files([str(file)]) == sha256(b"old")


@pytest.mark.slow
def test_an_object_on_s3_is_read_again_only_once_it_is_replaced(reads, tmp_path):
    with s3_folder(tmp_path) as uri:
        folder = Folder(uri)
        folder.write("corpus", b"old")
        files = [(folder / "corpus").location]
        assert [of_files(files), of_files(files), len(reads)] == [sha256(b"old"), sha256(b"old"), 1]
        time.sleep(1.1)  # S3 gives times in whole seconds.
        folder.write("corpus", b"new")
        assert of_files(files) == sha256(b"new")
