"""Checkpoints: whole tensors in safetensors files, committed by a manifest that is written last."""

import json
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raypipe.util.errors import InputError
from raypipe.util.formats import check_format
from raypipe.util.storage import Folder

if TYPE_CHECKING:
    from torch import Tensor

Tensors = Iterable[tuple[str, "Tensor"]]

FORMAT = 1
_NAME = re.compile(r"step-\d{6,}")
_MANIFEST = "manifest.json"
_ADVICE = "Move that folder away to use the one before it."


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, whose files are checked against their CRC-32 as they are read."""

    folder: Folder
    step: int
    checksums: dict[str, int]

    def read(self, name: str) -> bytes:
        try:
            content = self.folder.read(name)
        except FileNotFoundError:
            raise InputError(f"The checkpoint {self.folder.location} lacks {name}. {_ADVICE}") from None
        if zlib.crc32(content) != self.checksums.get(name):
            raise InputError(f"{name} in the checkpoint {self.folder.location} is damaged. {_ADVICE}")
        return content

    def state(self) -> dict[str, Any]:
        return json.loads(self.read("state.json"))

    def tensor_files(self, kind: str = "tensors") -> list[str]:
        return [name for name in self.checksums if name.startswith(f"{kind}-")]

    def load(self, name: str) -> dict[str, "Tensor"]:
        """Return the tensors of one file, sorted by name, since safetensors gives them in a random order."""
        import safetensors.torch  # Imported late, since the driver does not need torch.

        return dict(sorted(safetensors.torch.load(self.read(name)).items()))

    def tensors(self, kind: str = "tensors") -> Iterator[tuple[str, "Tensor"]]:
        """Yield the named tensors of one kind, loading one file at a time."""
        for name in self.tensor_files(kind):
            yield from self.load(name).items()

    def weights(self) -> Iterator[tuple[str, "Tensor"]]:
        for key, value in self.tensors():
            if key.startswith("weights/"):
                yield key.removeprefix("weights/"), value

    def unevaluated(self) -> dict[int, Tensors]:
        """Return the earlier weights that were still waiting for their evaluation, by step."""
        steps = {int(name.split("-")[1]) for name in self.checksums if name.startswith("unevaluated-")}
        return {step: self.tensors(f"unevaluated-{step}") for step in sorted(steps)}


def save_checkpoint(
    checkpoints: Folder,
    step: int,
    tensors: Tensors,
    state: dict[str, Any],
    files: Mapping[str, bytes],
    unevaluated: Mapping[int, Tensors] | None = None,
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    """Write a whole checkpoint from one process, call `before_commit`, and commit it."""
    checksums = write_share(checkpoints, step, tensors, unevaluated or {}, state_file(state) | dict(files))
    before_commit()
    commit_checkpoint(checkpoints, step, checksums)


def state_file(state: dict[str, Any]) -> dict[str, bytes]:
    """Return the name and the content of the file that `Checkpoint.state` reads."""
    return {"state.json": json.dumps(state).encode()}


def write_share(
    checkpoints: Folder,
    step: int,
    tensors: Tensors,
    unevaluated: Mapping[int, Tensors],
    files: Mapping[str, bytes],
    rank: int = 0,
    ranks: int = 1,
) -> dict[str, int]:
    """Write one rank's tensors and files into the checkpoint of `step`, and return each file's CRC-32."""
    from raypipe.models.buckets import in_buckets

    folder, checksums = checkpoints / _name(step), {}

    def write(name: str, content: bytes) -> None:
        folder.write(name, content)
        checksums[name] = zlib.crc32(content)

    kinds = {"tensors": tensors} | {f"unevaluated-{n}": named for n, named in unevaluated.items()}
    with _removed_on_error(checkpoints, step):
        for kind, named in kinds.items():
            for number, bucket in enumerate(in_buckets(named)):
                write(f"{kind}-{number * ranks + rank:05d}.safetensors", _serialize(bucket))
        for name, content in files.items():
            write(name, content)
    return checksums


def commit_checkpoint(checkpoints: Folder, step: int, checksums: Mapping[str, int]) -> None:
    """Write the manifest of `step`, given the checksums of every rank's files."""
    manifest = {"format": FORMAT, "step": step, "crc32": dict(sorted(checksums.items()))}
    with _removed_on_error(checkpoints, step):
        (checkpoints / _name(step)).write(_MANIFEST, json.dumps(manifest, indent=2).encode())


def _serialize(bucket: dict[str, "Tensor"]) -> bytes:
    import safetensors.torch

    # `save` would hold the GIL for seconds, and so stop the thread that trains. `save_file` does not.
    with tempfile.TemporaryDirectory() as scratch:
        safetensors.torch.save_file(bucket, path := Path(scratch, "bucket"))
        return path.read_bytes()


@contextmanager
def _removed_on_error(checkpoints: Folder, step: int) -> Iterator[None]:
    try:
        yield
    except OSError:
        with suppress(OSError):  # On a full disk, this frees the space to record the error.
            checkpoints.remove(_name(step))
        raise


def remove_checkpoint(checkpoints: Folder, step: int) -> None:
    # Remove the manifest first, so that a crash midway leaves an uncommitted checkpoint.
    (checkpoints / _name(step)).remove(_MANIFEST)
    checkpoints.remove(_name(step))


def remove_uncommitted(checkpoints: Folder) -> None:
    """Remove the checkpoint folders that have no manifest."""
    for name in checkpoints.names():
        if _NAME.fullmatch(name) and not (checkpoints / name).has(_MANIFEST):
            checkpoints.remove(name)


def _name(step: int) -> str:
    return f"step-{step:06d}"


def committed_steps(checkpoints: Folder) -> list[int]:
    names = filter(_NAME.fullmatch, checkpoints.names())
    return sorted(int(name.split("-")[1]) for name in names if (checkpoints / name).has(_MANIFEST))


def list_checkpoints(checkpoints: Folder) -> list[Checkpoint]:
    """Return the committed checkpoints, oldest first."""
    return [open_checkpoint(checkpoints / _name(step)) for step in committed_steps(checkpoints)]


def check_committed(checkpoints: Folder, step: int) -> None:
    """Raise InputError if the folder of `step`, which was once committed, is there but has no manifest."""
    if (folder := checkpoints / _name(step)).names():
        open_checkpoint(folder)


def open_checkpoint(folder: Folder) -> Checkpoint:
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        manifest = json.loads(folder.read(_MANIFEST))
        if isinstance(manifest["format"], int):
            check_format(manifest, FORMAT, f"The checkpoint {folder.location}")
            return Checkpoint(folder, int(manifest["step"]), dict(manifest["crc32"]))
    raise InputError(
        f"The checkpoint {folder.location} is not whole: it lacks a sound {_MANIFEST}. {_ADVICE}"
    )
