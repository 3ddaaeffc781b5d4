"""Files, on a local disk or behind any URI that pyarrow.fs opens."""

import copy
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from raypipe.util.errors import InputError

PULLED = "pulled:"  # The prefix of a location that `raypipe data pull` fetches.
SHIPPED = "shipped:"  # The prefix of a file that comes with raypipe, beside its recipes.

_PACKAGE = Path(__file__).parent.parent
_URI = re.compile(r"(.*?://[^/?]*)([^?]*)(.*)", re.DOTALL)  # the scheme and host, the path, and the options
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")


def home() -> Path:
    """Return the folder for what outlives a run: data, indexes, caches and the local MLflow store."""
    return Path(os.environ.get("RAYPIPE_HOME") or "~/.raypipe").expanduser().absolute()


def expand(path: str) -> Path:
    """Return the local path for `path`, with `~` and the `pulled:` and `shipped:` prefixes expanded."""
    if path.startswith(SHIPPED):
        # A wheel holds the recipes inside the package; a checkout has them beside it.
        folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
        return folder / path.removeprefix(SHIPPED)
    if path.startswith(PULLED):
        return home() / "data" / path.removeprefix(PULLED)
    try:
        return Path(path).expanduser()
    except RuntimeError:  # A name such as ~notes, where there is no such user.
        return Path(path)


def absolute(location: str) -> str:
    """Return a location that does not depend on the working directory. A URI is unchanged."""
    return location if "://" in location else str(expand(location).absolute())


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a path or URI, and the path within it.

    In a URI's path, `%20` and the like are decoded, and every other character but `?` stands for itself.
    """
    if not (uri := _URI.fullmatch(location)):
        return fs.LocalFileSystem(), absolute(location)
    host, path, options = uri.groups()
    try:
        return fs.FileSystem.from_uri(host + quote(_LONE_PERCENT.sub("%25", path), safe="/%:@=") + options)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot open {location}: {error}") from None


def open_bytes(location: str) -> pa.NativeFile:
    """Open a user's file for random access. Raise InputError if it cannot be read."""
    filesystem, path = resolve(location)
    try:
        kind = filesystem.get_file_info(path).type
        if kind == fs.FileType.File:
            return filesystem.open_input_file(path)
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error}") from None
    if location.startswith(PULLED):
        raise InputError(
            f"{location} is not here yet. Run `raypipe data pull {location.removeprefix(PULLED)}`."
        )
    cause = "is a folder, not a file" if kind == fs.FileType.Directory else "does not exist"
    raise InputError(f"{location} {cause}. Check the path.")


class Folder:
    """A local or remote folder. Only a local one can append to a file, so most files are written whole."""

    def __init__(self, location: str) -> None:
        self.location = absolute(location).rstrip("/")
        self._filesystem, path = resolve(self.location)
        self._path = path.rstrip("/") or path

    def __truediv__(self, name: str) -> "Folder":
        inner = copy.copy(self)  # It shares the connection, since opening one can take a request.
        inner._path = f"{self._path.rstrip('/')}/{name}"
        if uri := _URI.fullmatch(self.location):
            inner.location = f"{uri[1]}{uri[2].rstrip('/')}/{quote(name)}{uri[3]}"
        else:
            inner.location = f"{self.location}/{name}"
        return inner

    @property
    def local_path(self) -> Path | None:
        return Path(self._path) if isinstance(self._filesystem, fs.LocalFileSystem) else None

    def exists_as_folder(self) -> bool:
        return self._filesystem.get_file_info(self._path).type == fs.FileType.Directory

    def has(self, name: str) -> bool:
        return self._filesystem.get_file_info(f"{self._path}/{name}").type == fs.FileType.File

    def modified(self, name: str) -> float:
        """Return when a file was last written, in seconds since 1970."""
        if (nanoseconds := self._filesystem.get_file_info(f"{self._path}/{name}").mtime_ns) is None:
            raise FileNotFoundError(f"{name} is missing.")
        return nanoseconds / 1e9

    def names(self) -> list[str]:
        """Return the sorted names of the files and folders directly inside. A missing folder has none."""
        # Arrow's client for Google Cloud Storage lists only objects, so a subfolder shows only in a path.
        is_flat = self._filesystem.type_name == "gcs"
        selector = fs.FileSelector(self._path, allow_not_found=True, recursive=is_flat)
        paths = (info.path.removeprefix(self._path) for info in self._filesystem.get_file_info(selector))
        return sorted({path.strip("/").partition("/")[0] for path in paths})

    def read(self, name: str) -> bytes:
        with self._filesystem.open_input_stream(f"{self._path}/{name}", compression=None) as stream:
            return stream.read()

    def try_writing(self) -> None:
        """Raise the error that a write would raise, if any, and leave nothing behind."""
        if self.local_path is None:
            name = f".trial-{secrets.token_hex(4)}"
            self.write(name, b"")
            self._filesystem.delete_file(f"{self._path}/{name}")
            return
        nearest = next(path for path in (self.local_path, *self.local_path.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()

    def remove(self, name: str) -> None:
        """Remove a file, or a folder and its contents. A missing one is not an error."""
        path = f"{self._path}/{name}"
        with suppress(FileNotFoundError):
            if (kind := self._filesystem.get_file_info(path).type) == fs.FileType.Directory:
                self._filesystem.delete_dir(path)
            elif kind == fs.FileType.File:
                self._filesystem.delete_file(path)

    def write(self, name: str, content: bytes) -> None:
        """Write a file atomically: readers see the old content or the new, even after a power cut.

        An upload to an object store is atomic. A local file is written under another name, and renamed.
        """
        if self.local_path is None:
            with self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None) as stream:
                stream.write(content)
            return
        target = self.local_path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name}.partial")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        with suppress(OSError):  # Some file systems cannot sync a folder.
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
