"""Finding a model's files, in a folder or on the Hugging Face hub."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from raypipe.util.errors import InputError, first_line
from raypipe.util.storage import expand

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
AGENT_SETTINGS = "agent.yaml"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WANTED = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", AGENT_SETTINGS)
# Mistral's second copy of its weights, and other formats in subfolders. The subfolders of
# sentence-transformers, which are wanted, start with a number.
_UNWANTED = ("consolidated*", "[!0-9]*/*")
# The files that transformers caches too, and that change what a model does. Without the hub, they are enough.
_ESSENTIAL = (
    "config.json",
    "model*.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    AGENT_SETTINGS,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
)


def fetch_model(name: str) -> Path:
    """Return the folder of a model, named by its path, by `OWNER/NAME` or by `OWNER/NAME@REVISION`.

    The hub is contacted only if there is no complete local copy. For a PEFT adapter, the folder is a cached
    copy of its base model with the adapter merged in.
    """
    if is_adapter(folder := fetch_stored(name)):
        from raypipe.models.adapter_folders import merged_folder  # It loads the base through this module.

        return merged_folder(name, folder)
    if not _has_model(folder):
        raise InputError(f"The model {name} lacks config.json or safetensors weights.")
    return folder.absolute()


def fetch_stored(name: str) -> Path:
    """Return the folder of a model or of an adapter, as it is stored."""
    return _fetch(name, _WANTED, _ESSENTIAL)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def fetch_config(name: str) -> Path:
    """Return a folder with the model's config.json, without downloading a plain model's weights."""
    folder = fetch_model(name) if expand(name).is_dir() else fetch_files(name)
    if not (folder / "config.json").is_file():
        raise InputError(f"The model {name} lacks config.json.")
    return folder


def fetch_files(name: str, *patterns: str) -> Path:
    """Return the model's folder, with config.json and the files that match `patterns`, if they can be had."""
    configs = ("config.json", ADAPTER_CONFIG)
    folder = _fetch(name, (*configs, *patterns), configs)
    return fetch_model(name) if is_adapter(folder) else folder  # An adapter can change its base's config.


def fetch_tokenizer(name: str) -> Path:
    """Return a folder with the model's tokenizer, without downloading a plain model's weights."""
    return fetch_files(name, *VOCABULARIES, *_TOKENIZER)


def may_lack(name: str, file: str) -> bool:
    """Return whether the cached copy of a hub model lacks a file that the hub has, or may have."""
    folder = fetch_files(name, file)
    if expand(name).is_dir() or (folder / file).is_file():
        return False
    listing = _listing(name.partition("@")[0], folder)
    return listing is None or file in listing


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the tokenizer's files, and config.json, from which transformers infers the tokenizer's class."""
    names = (*VOCABULARIES, *_TOKENIZER, "chat_template.jinja", "chat_template.json", "config.json")
    return [folder / name for name in names if (folder / name).is_file()]


def _fetch(name: str, wanted: tuple[str, ...], essential: tuple[str, ...]) -> Path:
    """Return the model's folder or its cached snapshot, after downloading the wanted files that it lacks."""
    if expand(name).is_dir():
        return expand(name)
    repository, _, revision = name.partition("@")
    download = partial(
        snapshot_download, repository, revision=revision or None, ignore_patterns=list(_UNWANTED)
    )
    with suppress(OSError, ValueError):  # The library raises for a snapshot that is absent or incomplete.
        folder = Path(download(allow_patterns=list(essential), local_files_only=True))
        _complete(repository, folder, wanted)
        return folder
    try:
        return Path(download(allow_patterns=list(wanted)))
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise InputError(
            f"The model {name} is not a folder, and could not be fetched from the hub. Check its name, "
            f"your connection and, for a gated model, HF_TOKEN. ({first_line(error)})"
        ) from None


@cache  # One attempt a process, since the hub may be out of reach.
def _complete(repository: str, snapshot: Path, wanted: tuple[str, ...]) -> None:
    """Download what a snapshot lacks, at its own revision, unless the cached listing shows it to be whole.

    transformers caches only the files that it reads, and often no listing.
    """
    download = partial(
        snapshot_download,
        repository,
        revision=snapshot.name,
        allow_patterns=list(wanted),
        ignore_patterns=list(_UNWANTED),
    )
    with suppress(OSError, ValueError):
        if _listing(repository, snapshot) is not None:
            download(local_files_only=True)
            return
    with suppress(Exception):  # Without the hub, what is cached may still be enough.
        download()


def _listing(repository: str, snapshot: Path) -> list[str] | None:
    """Return the files that the hub has for a snapshot, if the cache holds their list."""
    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=snapshot.name)]
    except CachedRepoTreeNotFoundError:
        return None


def _has_model(folder: Path) -> bool:
    """Return whether the folder has config.json and every shard of the safetensors weights."""
    shards = [file for file in folder.glob("*.safetensors") if not file.name.startswith("consolidated")]
    totals = [int(shard.stem.rpartition("-of-")[2]) for shard in shards if "-of-" in shard.stem]
    return (folder / "config.json").is_file() and len(shards) >= max(totals, default=1)
