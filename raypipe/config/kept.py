"""A run's copies of the shipped recipes that began it, with which it resumes after those have changed."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from raypipe.config.plugin import plain_options
from raypipe.util.errors import InputError
from raypipe.util.storage import Folder

KEPT_FILE = "recipes.json"  # the text of each shipped file, by its path in configs/
_FIRST_RELEASE = Path(__file__).with_name("first_release")
_NUMBER = re.compile(r"-?[\d.]+([eE][-+]?\d+)?")
# A run directory may be a stranger's. Its copies may differ from today's files in numbers and switches, and
# in the text of these keys. Any other text could name code, a file or an address.
_FREE_TEXT = (
    "advantage matching expansion.* selection.* loss.* learner.* generator.* eval.* data.world.* "
    "reward.kind reward.metric env.instructions model.precision model.device cluster.divide"
)
_GUARDED = "*file *command *url *variable* *options* *sandbox* *replay tracking*"  # whatever their values


class Change(NamedTuple):
    """A key whose value differs between the kept recipe and today's. A key that is not set is None."""

    path: tuple[str, ...]
    kept: Any
    today: Any

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def is_harmless(self) -> bool:
        """Return whether the kept value may be taken from a directory that somebody else wrote."""
        if _matches(self.key, _GUARDED):
            return False
        return _matches(self.key, _FREE_TEXT) or (_has_no_text(self.kept) and _has_no_text(self.today))


def training_folder(values: dict[str, Any]) -> Folder | None:
    """Return the folder that a recipe's unvalidated `run.dir` names, if it holds a training run."""
    run = values.get("run")
    if not (isinstance(run, dict) and isinstance(run.get("dir"), str) and run["dir"]):
        return None
    with suppress(InputError, OSError):  # The check of run.dir reports a folder that cannot be read.
        folder = Folder(run["dir"])
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            return folder if json.loads(folder.read("summary.json"))["job"] == "train" else None
        return folder if "checkpoints" in folder.names() else None  # A damaged summary is made again.
    return None


def read_kept(folder: Folder) -> dict[str, str] | None:
    """Return a run's copies, or None if it kept none. Raise InputError if they are damaged."""
    try:
        texts = json.loads(folder.read(KEPT_FILE))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        texts = None
    if not (isinstance(texts, dict) and all(isinstance(text, str) for text in texts.values())):
        raise InputError("it does not hold the texts of recipes")
    return texts


def first_release() -> dict[str, str]:
    """Return the first release's text of the recipes that have changed since. Its runs kept no copies."""
    paths = _FIRST_RELEASE.rglob("*.yaml")
    return {path.relative_to(_FIRST_RELEASE).as_posix(): path.read_text("utf-8") for path in paths}


def began_with_today(folder: Folder, changes: list[Change]) -> bool:
    """Return whether a run with no copies stored more of today's values than of the first release's."""
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        stored, lead = yaml.safe_load(folder.read("config.yaml")), 0
        for change in changes:
            value = stored
            for name in change.path:
                value = value.get(name) if isinstance(value, dict) else None
            lead += (value == plain_options(change.today)) - (value == plain_options(change.kept))
        return lead > 0
    return False


def changes_between(kept: Any, today: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """Yield the keys at which two recipes' unvalidated values differ."""
    if kept == today:
        return
    if (kept or today) and all(each is None or isinstance(each, Mapping) for each in (kept, today)):
        kept, today = kept or {}, today or {}
        for name in {**kept, **today}:
            yield from changes_between(kept.get(name), today.get(name), (*path, str(name)))
    else:
        yield Change(path, kept, today)


def _has_no_text(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_has_no_text, value))
    return not value or value is True or bool(isinstance(value, str) and _NUMBER.fullmatch(value))


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())
