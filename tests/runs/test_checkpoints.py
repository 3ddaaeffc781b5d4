import pytest
import torch

from raypipe.buckets import in_buckets
from raypipe.errors import InputError
from raypipe.runs.checkpoints import list_checkpoints, save_checkpoint
from raypipe.storage import Folder

TENSORS = {"a": torch.arange(4.0), "b": torch.ones(2, 2), "c": torch.zeros(9)}


def test_a_checkpoint_counts_only_once_its_manifest_is_written(tmp_path, monkeypatch):
    folder, write = Folder(tmp_path.as_uri()), Folder.write
    save_checkpoint(folder, 2, TENSORS.items(), {"k": 1}, {"extra": b"x"})

    def disk_full(self, name, content):
        if name == "extra":
            raise OSError("No space left on device")
        write(self, name, content)

    monkeypatch.setattr(Folder, "write", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(folder, 3, TENSORS.items(), {}, {"extra": b"x"})
    (checkpoint,) = list_checkpoints(folder)
    assert (checkpoint.step, checkpoint.state(), checkpoint.read("extra")) == (2, {"k": 1}, b"x")
    torch.testing.assert_close(dict(checkpoint.tensors()), TENSORS)


def test_damage_is_noticed(tmp_path):
    save_checkpoint(Folder(str(tmp_path)), 1, TENSORS.items(), {}, {})
    (file,) = tmp_path.glob("*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match="damaged"):
        list(list_checkpoints(Folder(str(tmp_path)))[0].tensors())


def test_buckets_keep_to_their_limit():
    assert [list(bucket) for bucket in in_buckets(TENSORS.items(), limit=32)] == [["a", "b"], ["c"]]
