"""From a YAML file and dotted overrides to a validated Recipe."""

import difflib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from raypipe.config import kept
from raypipe.config.mix import OWN_SECTIONS, member_values, only_member
from raypipe.config.recipe import Recipe, family_defaults, kinds_of
from raypipe.config.section import Numeral
from raypipe.config.tools import ToolConfig
from raypipe.util.decoding import read_text, warn_once
from raypipe.util.errors import InputError
from raypipe.util.secrets import redact
from raypipe.util.storage import SHIPPED, Folder, expand

M = TypeVar("M", bound=BaseModel)
_Reading = tuple[dict[str, Any], dict[str, str]]  # a recipe's values, and the texts of its shipped files

_SHIPPED = expand(SHIPPED)
_MAX_RECIPE_BYTES = 1 << 20
_MAX_DEPTH = 50
_MAX_VALUES = 100_000
_MAX_FILES = 100
_MAX_KEYS_SHOWN = 4
_MEMBER = re.compile(r"^\.env\.tasks\.[^.]+")
_TOO_DEEP = f"it is past the limit of {_MAX_DEPTH} levels"
# When a key here changes, the inherited keys that are listed for it are dropped. Otherwise one service's API
# key could be sent to another, or one loss could clip at the range of another.
_TIED = {
    "kind": ("url", "key_variable", "clip_low", "clip_high", "average", "average_length"),
    "provider": ("url", "key_variable"),
    "file": ("name", "options"),
}


def shipped_recipes() -> list[str]:
    """Return the shipped recipes' names. A file whose name starts with _ is only a part of others."""
    return sorted(
        path.relative_to(_SHIPPED).with_suffix("").as_posix() for path in _SHIPPED.rglob("[!_]*.yaml")
    )


def load_recipe(source: str, overrides: Sequence[str] = (), sections: Sequence[str] = ()) -> Recipe:
    """Read a shipped recipe's name or a path, with what it extends, then apply `key=value` overrides.

    If `run.dir` holds a training run, its copies of the shipped files take the place of today's.
    `sections` are overrides that are applied before the others, and before a task of a mix is chosen.
    """

    def read(copies: Mapping[str, str]) -> _Reading:
        files = _Files(copies)
        return with_overrides(files.read_recipe(source), sections), files.texts

    values, texts = read({})
    if texts and (folder := kept.training_folder(_overridden(values, overrides))):
        values, texts = _as_it_began(folder, read, overrides) or (values, texts)
    recipe = make_recipe(values, overrides, f"The recipe {source}")
    recipe.shipped_texts.update(texts)
    return recipe


def _as_it_began(
    folder: Folder, read: Callable[[Mapping[str, str]], _Reading], overrides: Sequence[str]
) -> _Reading | None:
    """Return what a command reads with a run's copies of the shipped files, or None to use today's."""
    # Today's values stay unvalidated, since an earlier run's overrides need not suit them.
    today, name = _overridden(read({})[0], overrides), redact(f"{kept.KEPT_FILE} of {folder.location}")
    try:
        copies = kept.read_kept(folder)
        values, texts = read(kept.first_release() if copies is None else copies)
        changes = list(kept.changes_between(_overridden(values, overrides), today))
        if copies and changes:
            make_recipe(values, overrides, "its recipe")
    except (InputError, OSError, ValueError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        warn_once(f"Warning: {name} cannot be used, so today's recipes are read: {cause!a:.300}")
        return None
    if copies is None and changes and kept.began_with_today(folder, changes):
        return None
    if copies and (unsafe := [change for change in changes if not change.is_harmless]):
        warn_once(f"Warning: {name} may not change {_keys(unsafe)}, so today's recipes are read.")
        return None
    if changes:
        warn_once(
            f"This run keeps the shipped recipe that it began with. Today's differs in {_keys(changes)}."
        )
    return values, (copies or {}) | texts


def _keys(changes: Sequence[kept.Change]) -> str:
    shown = ", ".join(ascii(change.key)[1:-1] for change in changes[:_MAX_KEYS_SHOWN])
    return shown + (f" and {len(changes) - _MAX_KEYS_SHOWN} more" if changes[_MAX_KEYS_SHOWN:] else "")


def read_recipe(source: str, copies: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Return a recipe's unvalidated values, merged with what it extends and by default named for its file.

    `copies` are texts that take the place of shipped files, by their paths in configs/.
    """
    return _Files(copies or {}).read_recipe(source)


def make_recipe(values: dict[str, Any], overrides: Sequence[str], what: str) -> Recipe:
    """Apply the overrides and validate the recipe. `what` names it in an error."""
    values = _overridden(values, overrides)
    for name, member in member_values(values).items():
        own = (*OWN_SECTIONS, "expansion") if member.get("expansion") else OWN_SECTIONS
        kinds = {key: kind for key, kind in _default_kinds().items() if key in own}
        values = merge(values, {"env": {"tasks": {name: merge(kinds | family_defaults(member), member)}}})
    return _validate(Recipe, merge(_default_kinds() | family_defaults(values), values), what)


def _overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    task, overrides = split_task(overrides)
    return with_overrides(only_member(values, task) if task else values, overrides)


def split_task(overrides: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the member of a mix that an override `task=NAME` chooses, if any, and the other overrides."""
    names = [each.removeprefix("task=") for each in overrides if each.startswith("task=")]
    return names[-1] if names else None, [each for each in overrides if not each.startswith("task=")]


def make_settings(model: type[M], values: dict[str, Any], overrides: Sequence[str]) -> M:
    """Apply the overrides and validate the settings of a command that takes only a few sections."""
    kinds = {name: kind for name, kind in _default_kinds().items() if name in model.model_fields}
    return _validate(model, with_overrides(merge(kinds, values), overrides), "A setting")


def with_overrides(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the values with each `key=value` override applied."""
    updates = [_parse_override(override) for override in overrides]
    # The loss's keys are applied as one, so that `loss.kind` does not drop a clip range given before it.
    losses = [update.pop("loss") for update in updates if "loss" in update]
    for _, alike in itertools.groupby(losses, key=type):  # `loss=null` still resets the section.
        updates.append({"loss": reduce(merge, alike)})
    merged = reduce(merge, updates, values)
    for key in (override.partition("=")[0] for override in overrides):
        if _lacks(merged, key.split(".")):
            warn_once(
                f"Warning: the override of {key!a:.80} has no effect, because a later one resets its "
                "section, or changes its kind, provider or file. If it still applies, give it after that one."
            )
    return merged


def _lacks(values: Any, names: Sequence[str]) -> bool:
    """Return whether a section on the way to a dotted key is there, but has lost the next name."""
    if not (names and isinstance(values, dict)):
        return False
    return names[0] not in values or _lacks(values[names[0]], names[1:])


def _validate(model: type[M], values: dict[str, Any], what: str) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = "\n".join(f"  {_explain(model, details)}" for details in error.errors())
        raise InputError(f"{what} is not valid:\n{problems}") from None


class _Loader(yaml.SafeLoader):
    """A YAML loader that leaves numbers and dates for pydantic to convert, and refuses a repeated key."""

    def get_single_node(self) -> yaml.Node | None:
        """Parse the document, and refuse it if it is too deep or too large once its aliases are expanded."""
        try:
            root = super().get_single_node()
        except RecursionError:
            raise yaml.YAMLError(_TOO_DEEP) from None
        level, values, characters = [root] if root else [], 0, 0
        for _ in range(_MAX_DEPTH + 1):
            below: list[yaml.Node] = []
            for node in level:
                if isinstance(node, yaml.ScalarNode):
                    characters += len(node.value)
                else:
                    values += len(node.value)
                    below += (
                        itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
                    )
                if values > _MAX_VALUES or characters > _MAX_RECIPE_BYTES:
                    raise yaml.YAMLError(
                        f"with its aliases expanded, it is past the limit of {_MAX_VALUES:,} values or 1 MiB"
                    )
            level = below
        if level:
            raise yaml.YAMLError(_TOO_DEEP)
        return root

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: Numeral(node.value))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?[\d.]+[eE][-+]?\d+$"), "-0123456789")


class _Files:
    """One reading of a recipe's files, in which `copies` take the place of shipped ones."""

    def __init__(self, copies: Mapping[str, str]) -> None:
        self._copies, self._reads = copies, 0
        self.texts: dict[str, str] = {}  # of the shipped files that were read

    def read_recipe(self, source: str) -> dict[str, Any]:
        path = self._find(source, Path())
        values = self._read(path, ())
        return merge(values, {"run": {"name": path.stem}} if not _sets_run_name(values) else {})

    def _find(self, source: str, beside: Path, is_for_copy: bool = False) -> Path:
        for path in (beside / expand(source), _SHIPPED / f"{source}.yaml", beside / f"{source}.yaml"):
            name = _shipped_name(path)
            # A copy may be a stranger's, so it cannot extend a file of the user's.
            if name in self._copies or ((name or not is_for_copy) and path.is_file()):
                return path
        nearest = difflib.get_close_matches(source, shipped_recipes(), 4, cutoff=0.5) or ["quickstart"]
        raise InputError(
            f"No recipe {source}: give a YAML file, or a shipped name such as {', '.join(nearest)}."
        )

    def _read(self, path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
        self._reads += 1
        if self._reads > _MAX_FILES:
            raise InputError(
                f"{extended_by[0]} is past the limit of {_MAX_FILES} files that a recipe extends."
            )
        if path.resolve() in extended_by:
            raise InputError(f"{path} extends itself. Remove one `extends`.")
        try:
            values = yaml.load(self._text(path), _Loader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = f", line {mark.line + 1}" if mark else ""
            raise InputError(f"{path}{line} is not valid YAML: {getattr(error, 'problem', error)}") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} must hold sections such as `model:` and `data:`.")
        bases = values.pop("extends", None) or []
        merged: dict[str, Any] = {}
        for base in bases if isinstance(bases, list) else [bases]:
            found = self._find(str(base), path.parent, _shipped_name(path) in self._copies)
            merged = merge(merged, self._read(found, (*extended_by, path.resolve())))
        return merge(merged, values)

    def _text(self, path: Path) -> str:
        name = _shipped_name(path)
        copy = self._copies.get(name) if name else None
        if (path.stat().st_size if copy is None else len(copy)) > _MAX_RECIPE_BYTES:
            raise InputError(f"{path} is past the limit of 1 MiB, and so too large for a recipe.")
        text = read_text(str(path)) if copy is None else copy
        if name:
            self.texts[name] = text
        return text


def _shipped_name(path: Path) -> str | None:
    """Return a file's path within the shipped recipes, or None if it lies elsewhere."""
    with suppress(ValueError, RuntimeError):
        return path.resolve().relative_to(_SHIPPED.resolve()).as_posix()
    return None


def _sets_run_name(values: dict[str, Any]) -> bool:
    run = values.get("run")
    return run is not None and (not isinstance(run, dict) or "name" in run)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"Write the override {override} as key=value, for example run.steps=20.")
    value: Any = Numeral(text) if text[-1:].isdigit() else text
    if text[:1] in "[{" or text.lower() in ("null", "true", "false"):
        try:
            value = yaml.load(text, _Loader)
        except yaml.YAMLError as error:
            cause = getattr(error, "problem", error)
            raise InputError(f"The value of {key} is not a valid YAML list or mapping: {cause}") from None
    if key.count(".") >= _MAX_DEPTH:
        raise InputError(f"The key {key:.80} is not valid: {_TOO_DEEP}.")
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def merge(base: Any, update: Any, place: str = "") -> Any:
    """Return `base` with `update` merged in recursively. `place` is their dotted path in the recipe.

    A section whose `kind` changes loses the keys of other kinds, and those in `_TIED`. A key that
    `update` sets is taken out of the base's `cluster.divide`.
    """
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    if not place:
        base = _without_dividing(base, update)
    place = _MEMBER.sub("", place)  # A member of a mix has the sections of a recipe.
    if place == ".loss" and "kind" in update:
        base = _default_kinds()["loss"] | base  # A clip range that was set with no kind is PPO's.
    if update.get("kind", base.get("kind")) != base.get("kind"):
        foreign = _keys_of_other_kinds(place.removeprefix("."), update["kind"])
        base = {key: value for key, value in base.items() if key not in foreign}
    is_section = place.count(".") == 1
    for name, tied in _TIED.items():
        if is_section and name in base.keys() & update.keys() and base[name] != update[name]:
            base = {key: value for key, value in base.items() if key not in tied}
    return base | {key: merge(base.get(key), value, f"{place}.{key}") for key, value in update.items()}


def _without_dividing(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Return `base` without those entries of `cluster.divide` that `update` gives a value."""
    if not (isinstance(cluster := base.get("cluster"), dict) and isinstance(cluster.get("divide"), list)):
        return base
    given = [f"{name}.{key}" for name, keys in update.items() if isinstance(keys, dict) for key in keys]
    return base | {"cluster": cluster | {"divide": [key for key in cluster["divide"] if key not in given]}}


def _keys_of_other_kinds(section: str, kind: object) -> set[str]:
    kinds = kinds_of(Recipe.model_fields.get(section))
    own = {key for name, each in kinds.items() if name == kind for key in each.model_fields}
    if kind == "plugin":  # Recipes of the first release rely on this: there a plug-in had no `think`.
        own.discard("think")
    return {key for each in kinds.values() for key in each.model_fields} - own


def _default_kinds() -> dict[str, Any]:
    fields = Recipe.model_fields.items()
    return {name: {"kind": field.default.kind} for name, field in fields if kinds_of(field)}


def _known_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in kinds_of(field).values() or (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _known_keys(kind, f"{prefix}{name}.")


def _explain(model: type[BaseModel], details: ErrorDetails) -> str:
    """Return one of pydantic's errors as a line, with the nearest key if the given one is unknown."""
    names = [str(name) for name in details["loc"]]
    if names[:3] == ["env", "mix", "tasks"] and len(names) > 4 and names[4] in model.model_fields:
        return f"env.tasks.{names[3]}.{_explain(model, {**details, 'loc': details['loc'][4:]})}"
    section = model.model_fields.get(names[0]) if len(names) > 1 else None
    kind = names.pop(1) if kinds_of(section) else None
    tool = names.pop(3) if names[:2] == ["env", "tools"] and len(names) > 3 else None
    key = ".".join(names)
    if details["type"] != "extra_forbidden":
        message = details["msg"].removeprefix("Value error, ")
        return f"{key}: {message}" if key else message
    if tool:
        entries = {each.model_fields["kind"].default: each for each in get_args(get_args(ToolConfig)[0])}
        return f"{key}: unknown key. A `{tool}` tool has the keys {', '.join(entries[tool].model_fields)}."
    known = list(_known_keys(model))
    if key in known:
        return f"{key}: not a key when {names[0]}.kind is {kind}"
    same_name = [other for other in known if other.endswith(f".{names[-1]}")]
    nearest = difflib.get_close_matches(key, known, 1, cutoff=0.8) or same_name
    nearest = nearest or difflib.get_close_matches(key, known, 1, cutoff=0)
    return f"{key}: unknown key. Did you mean {nearest[0]}?"
