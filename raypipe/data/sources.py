"""Finds the files at a user's location, which is a file, a glob or a folder, and opens them."""

import fnmatch
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from pyarrow import fs

from raypipe.data.archives import DAMAGE, DOCUMENTS, Source, is_compressed, is_hidden, unpacked
from raypipe.util.decoding import warn_once
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact
from raypipe.util.storage import expand, open_bytes, resolve

__all__ = ["DAMAGE", "Source", "files_of", "is_saved_dataset", "open_sources", "split_mapping", "text_bytes"]

_MAPPING = re.compile(r"#(\w+=[^#/]*)$")
_TABLE = re.compile(r"\.(jsonl|ndjson|parquet|[ct]sv)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_SHARD = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")  # what the datasets library's save_to_disk writes


def split_mapping(location: str) -> tuple[str, dict[str, str]]:
    """Split FILE#question=Frage,answer=Antwort into the file and a mapping from field to column."""
    if not (found := _MAPPING.search(location)) or ("://" not in location and expand(location).exists()):
        return location, {}
    pairs = [unquote(pair).lower().partition("=") for pair in found[1].split(",")]
    return location[: found.start()], {field.strip(): column.strip() for field, _, column in pairs}


def files_of(location: str) -> list[str]:
    """Return the files that a path or glob names, sorted by name. For a folder, return its documents."""
    return list(files_by_path(location).values())


def files_by_path(location: str) -> dict[str, str]:
    """Return the files of `files_of`, each under its path within the folder or the glob's fixed part."""
    kind, is_uri = _kind(location), "://" in location
    base, mark, options = location.partition("?") if is_uri else (location, "", "")
    prefix = (
        f"{base.rstrip('/')}/"
        if kind == fs.FileType.Directory
        else re.sub(r"[^/]*([*?\[].*)?$", "", base, count=1)
    )
    decode = unquote if is_uri else str
    pattern = base[len(prefix) :]
    if kind == fs.FileType.File or (kind == fs.FileType.NotFound and not re.search(r"[*?\[]", pattern)):
        return {decode(base.rpartition("/")[2]): location}
    filesystem, root = resolve((prefix or ".") + mark + options)
    try:
        found = filesystem.get_file_info(fs.FileSelector(root, True, recursive="/" in pattern or not pattern))
    except OSError as error:
        raise InputError(f"Cannot list {location}: {error}") from None
    names = sorted(each.path[len(root) :].lstrip("/") for each in found if each.is_file)
    visible = [name for name in names if not is_hidden(name)]
    if not pattern:
        names = _shards(location, visible) or _documents(location, visible)
    elif not (names := [name for name in visible if _matches(name, decode(pattern))]):
        raise InputError(f"{location} matches no file.")
    return {name: prefix + (quote(name) if is_uri else name) + mark + options for name in names}


def is_saved_dataset(location: str) -> bool:
    """Return whether `location` is a folder that the datasets library's `save_to_disk` wrote."""
    filesystem, path = resolve(split_mapping(location)[0])
    markers = filesystem.get_file_info(
        [f"{path.rstrip('/')}/{name}.json" for name in ("state", "dataset_dict")]
    )
    return any(marker.is_file for marker in markers)


def _shards(location: str, names: list[str]) -> list[str]:
    """Return the Arrow files of a folder that `save_to_disk` wrote, or none for any other folder."""
    shards = [name for name in names if _SHARD.fullmatch(name.rpartition("/")[2])]
    if not {"state.json", "dataset_dict.json"} & set(names):
        return []
    if len(splits := sorted({name.rpartition("/")[0] for name in shards})) > 1:
        raise InputError(f"{location} holds the splits {', '.join(splits)}. Name the folder of one.")
    return shards


def _documents(location: str, names: list[str]) -> list[str]:
    if table := next((name for name in names if _TABLE.search(name)), None):
        raise InputError(
            f"{location} holds data files, such as {table}. "
            "Name them with a glob, or its documents with **/*.md."
        )
    documents = [name for name in names if name.lower().endswith(DOCUMENTS)]
    if not documents:
        raise InputError(f"{location} is a folder with no .txt, .md or .mdx file. Name a file, or a glob.")
    if left_out := len(names) - len(documents):
        warn_once(f"{location}: {left_out} files that are not .txt, .md or .mdx are left out.")
    return documents


def text_bytes(location: str) -> int:
    """Estimate the size of the text at `location`, as three times the file size if it is compressed."""
    total = 0
    for file in files_of(split_mapping(location)[0]):
        with open_bytes(file) as raw:
            start = raw.read(8)
            total += raw.size() * (3 if is_compressed(start) or start.startswith(b"PAR1") else 1)
    return total


def open_sources(location: str) -> Iterator[Source]:
    """Yield each file at `location`, unpacked. A source stays open until the next one is requested."""
    is_folder = _kind(location) == fs.FileType.Directory
    for path, file in files_by_path(location).items():
        with open_bytes(file) as raw:
            is_document = is_folder and path.lower().endswith(DOCUMENTS)
            yield from unpacked(Source(redact(file), raw, b"", is_document, path, file != location))


def _kind(location: str) -> fs.FileType:
    filesystem, path = resolve(location)
    try:
        return filesystem.get_file_info(path).type
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error}") from None


def _matches(name: str, pattern: str) -> bool:
    if "**/" in pattern:
        return any(fnmatch.fnmatchcase(name, each) for each in (pattern, pattern.replace("**/", "")))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)
