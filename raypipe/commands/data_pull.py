"""Fetches the papers' datasets from the Hugging Face hub, to where `pulled:NAME` finds them."""

import difflib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

from raypipe.config.loading import load_recipe, shipped_recipes
from raypipe.data.sources import split_mapping
from raypipe.util.errors import InputError, first_line
from raypipe.util.storage import PULLED, expand

_FLASHRAG = {
    "nq": ("train", "dev", "test"),
    "triviaqa": ("train", "dev", "test"),
    "popqa": ("test",),
    "hotpotqa": ("train", "dev"),
    "2wikimultihopqa": ("train", "dev"),
    "musique": ("train", "dev"),
    "bamboogle": ("test",),
}
_ONE_PART = "-00000-of-00001.parquet"
# Maps our name for a file to its repository, followed by the parts that are concatenated to make it.
FILES: dict[str, tuple[str, ...]] = {
    **{
        f"{name}-{split}": ("RUC-NLPIR/FlashRAG_datasets", f"{name}/{split}.jsonl")
        for name, splits in _FLASHRAG.items()
        for split in splits
    },
    **{
        f"mbpp-{split}": ("google-research-datasets/mbpp", f"full/{split}{_ONE_PART}")
        for split in ("train", "validation", "test")
    },
    "humaneval-test": ("openai/openai_humaneval", f"openai_humaneval/test{_ONE_PART}"),
    **{f"apps-{split}": ("codeparrot/apps", f"{split}.jsonl") for split in ("train", "test")},
    "wiki-18-corpus": ("PeterJinGo/wiki-18-corpus", "wiki-18.jsonl.gz"),
    "wiki-18-index": ("PeterJinGo/wiki-18-e5-index", "part_aa", "part_ab"),
}


@dataclass(frozen=True)
class Download:
    """A file that has yet to be fetched."""

    name: str
    sizes: tuple[int, ...]  # of its parts, in bytes


def files_named(names: Sequence[str]) -> list[str]:
    """Return the keys of `FILES` for some names. Each names a file, a dataset, or a recipe that uses some."""
    return list(dict.fromkeys(file for name in names for file in _files_of(name.removeprefix(PULLED))))


def _files_of(name: str) -> list[str]:
    wanted = {"2wiki": "2wikimultihopqa"}.get(name.lower(), name.lower())
    if found := [file for file in FILES if wanted in (file, file.rpartition("-")[0])]:
        return found
    if name not in shipped_recipes() and not expand(name).is_file():
        datasets = list(dict.fromkeys(file.rpartition("-")[0] for file in FILES))
        nearest = difflib.get_close_matches(wanted, [*datasets, *FILES, *shipped_recipes()], 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are {', '.join(datasets)}."
        raise InputError(f"{name} is neither a dataset nor a recipe. {hint}")
    recipe = load_recipe(name)
    places: list[str | None] = []
    for each in (recipe, *recipe.members.values()):
        data = each.data
        places += [*data.train, *data.validation, *data.test, data.corpus]
        places.append(each.index.index if each.index else None)
    named = [
        split_mapping(place)[0].removeprefix(PULLED) for place in places if place and place.startswith(PULLED)
    ]
    if unknown := set(named) - FILES.keys():
        raise InputError(
            f"The recipe {name} names {PULLED}{min(unknown)}, which is no file that can be pulled."
        )
    return named


def plan_downloads(files: Sequence[str]) -> list[Download]:
    """Return a download for each missing file. Fetch only the sizes, and check that they fit on the disk."""
    downloads = []
    for name in (name for name in files if not expand(PULLED + name).is_file()):
        repository, *parts = FILES[name]
        with _explain_errors(name):
            urls = (hf_hub_url(repository, part, repo_type="dataset") for part in parts)
            downloads.append(Download(name, tuple(get_hf_file_metadata(url).size or 0 for url in urls)))
    folder = expand(PULLED)
    folder.mkdir(parents=True, exist_ok=True)
    room_to_join = max((size for each in downloads for size in each.sizes[1:]), default=0)
    already_fetched = sum(path.stat().st_size for path in folder.glob(".partial/**/*") if path.is_file())
    needed, free = (
        sum(sum(each.sizes) for each in downloads) + room_to_join - already_fetched,
        shutil.disk_usage(folder).free,
    )
    if needed > free:
        raise InputError(
            f"They need {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. "
            "Set RAYPIPE_HOME to a larger disk."
        )
    return downloads


def pull(download: Download) -> None:
    """Download a file, which appears only once it is complete. A retry keeps the parts already fetched."""
    target, (repository, *parts) = expand(PULLED + download.name), FILES[download.name]
    scratch = target.parent / ".partial" / download.name
    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{scratch}.lock"), _explain_errors(download.name):
        joined, end = scratch / "joined", 0
        for part, size in zip(parts, download.sizes, strict=True) if not target.exists() else ():
            end += size
            if not joined.exists() or joined.stat().st_size < end:
                fetched = Path(hf_hub_download(repository, part, repo_type="dataset", local_dir=scratch))
                _write_part(fetched, joined, end - size)
        if not target.exists():
            joined.replace(target)
        shutil.rmtree(scratch, ignore_errors=True)


def _write_part(part: Path, joined: Path, offset: int) -> None:
    """Write a downloaded part into the joined file, at `offset`."""
    if offset == 0:
        part.replace(joined)
        return
    with joined.open("r+b") as whole, part.open("rb") as piece:
        whole.seek(offset)
        shutil.copyfileobj(piece, whole, 1 << 24)


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    """Turn any failure to fetch `name` into an InputError that says what to check."""
    try:
        yield
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        raise InputError(
            f"{name} could not be fetched from {FILES[name][0]}. Check your connection, your disk and any "
            f"HF_ENDPOINT, and run this again to go on. ({first_line(error)})"
        ) from None
