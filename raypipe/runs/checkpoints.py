"""Checkpoints: whole tensors in safetensors files, committed by a manifest that is written last."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from raypipe.buckets import in_buckets
from raypipe.errors import InputError
from raypipe.formats import check_format
from raypipe.storage import Folder

FORMAT = 1
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    step: int
    checksums: dict[str, int]

    def read(self, name: str) -> bytes:
        try:
            content = self.folder.read(name)
        except FileNotFoundError:
            raise InputError(f"The checkpoint {self.folder.location} lacks {name}.") from None
        if zlib.crc32(content) != self.checksums[name]:
            raise InputError(f"{name} in the checkpoint {self.folder.location} is damaged.")
        return content

    def state(self) -> dict[str, Any]:
        return json.loads(self.read("state.json"))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name in self.checksums:
            if name.endswith(".safetensors"):
                # Sorted, since ranks must go through them together and each gets them in another order.
                yield from sorted(safetensors.torch.load(self.read(name)).items())

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for key, value in self.tensors():
            if key.startswith("weights/"):
                yield key.removeprefix("weights/"), value


def save_checkpoint(
    checkpoints: Folder,
    step: int,
    tensors: Iterable[tuple[str, Tensor]],
    state: dict[str, Any],
    files: Mapping[str, bytes],
) -> None:
    folder = checkpoints / f"step-{step:06d}"
    checksums = {}

    def write(name: str, content: bytes) -> None:
        folder.write(name, content)
        checksums[name] = zlib.crc32(content)

    for number, bucket in enumerate(in_buckets(tensors)):
        write(f"tensors-{number:05d}.safetensors", safetensors.torch.save(bucket))
    for name, content in {"state.json": json.dumps(state).encode(), **files}.items():
        write(name, content)
    folder.write(
        _MANIFEST, json.dumps({"format": FORMAT, "step": step, "crc32": checksums}, indent=2).encode()
    )


def list_checkpoints(checkpoints: Folder) -> list[Checkpoint]:
    """The committed ones, oldest first."""
    folders = (checkpoints / name for name in checkpoints.names() if name.startswith("step-"))
    found = [open_checkpoint(folder) for folder in folders if _MANIFEST in folder.names()]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def open_checkpoint(folder: Folder) -> Checkpoint:
    try:
        manifest = json.loads(folder.read(_MANIFEST))
    except (OSError, ValueError):
        raise InputError(
            f"The checkpoint {folder.location} is not whole: it lacks a sound {_MANIFEST}."
        ) from None
    check_format(manifest, FORMAT, f"The checkpoint {folder.location}")
    return Checkpoint(folder, manifest["step"], manifest["crc32"])
