"""Writes docs/keys.md from the config classes.

A key's meaning is the comment at the end of its line, or else the one directly above it.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raypipe.config.recipe import Recipe, kinds_of
from raypipe.config.section import Files

PAGE = Path(__file__).with_name("keys.md")
_OPENING = """\
<!-- Generated from raypipe/config. Edit the comments there, and run `python docs/make_keys.py`. -->

# Recipe keys

[Recipes](recipes.md#recipes) says how keys are set and merged. One that ends in `_s` is in seconds.
A section whose default is `null` is off until one of its keys is set.
One that needs none can be set to `{}`.
"""
_TYPES = {"string": "text", "boolean": "true or false", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


@dataclass(frozen=True)
class Key:
    name: str
    values: str
    default: str
    meaning: str
    kind: str | None = None  # of its section, if that is a tagged union


def all_keys() -> list[Key]:
    """Sections are keys too. One that several kinds have is there once for each."""
    return list(_keys(Recipe))


def page() -> str:
    keys = all_keys()
    contents = " · ".join(f"[{name}](#{name})" for name in Recipe.model_fields)
    sections = [
        _section(field, [key for key in keys if key.name.partition(".")[0] == name])
        for name, field in Recipe.model_fields.items()
    ]
    return "\n".join([_OPENING, contents + "\n", *sections])


def _keys(
    model: type[BaseModel], prefix: str = "", given: object = None, kind: str | None = None
) -> Iterator[Key]:
    """`given` is the default of the field that holds this model, and comes before the model's own."""
    schemas = _schemas(model)
    for name, field in model.model_fields.items():
        default = getattr(given, name) if type(given) is model else field.default
        shown = "required" if field.is_required() and type(given) is not model else _shown(default)
        inner = _models(field)
        values = "section" if inner and not isinstance(default, str) else _values(schemas[name])
        if field.metadata == [*get_args(Files)[1:]]:
            values = "a file, or a list"
        yield Key(prefix + name, values, shown, _meaning(model, name), kind)
        for each in inner:
            tag = each.model_fields["kind"].default if kinds_of(field) else kind
            yield from _keys(each, f"{prefix}{name}.", default, tag)


def _models(field: FieldInfo) -> list[type[BaseModel]]:
    types = kinds_of(field).values() or (field.annotation, *get_args(field.annotation))
    return [each for each in types if isinstance(each, type) and issubclass(each, BaseModel)]


@cache
def _schemas(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema()["properties"]


def _values(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return "a section with the keys below"
    if "anyOf" in schema:
        return ", or ".join(map(_values, schema["anyOf"]))
    if "oneOf" in schema:
        return "entries by `kind`: " + ", ".join(f"`{kind}`" for kind in schema["discriminator"]["mapping"])
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"[{', '.join(map(_values, schema['prefixItems']))}]"
    if schema["type"] == "array":
        items = _values(schema["items"])
        return "a list of texts" if items == "text" else f"a list of {items}"
    if pattern := schema.get("pattern"):
        return "URL" if pattern.startswith("^http") else f"text like `{pattern}`"
    name = _TYPES.get(schema["type"], schema["type"])
    if "minimum" in schema and "maximum" in schema:
        return f"{name}, {schema['minimum']} to {schema['maximum']}"
    bounds = " and ".join(f"{sign} {schema[bound]}" for bound, sign in _BOUNDS.items() if bound in schema)
    return f"{name} {bounds}".strip()


def _shown(default: object) -> str:
    """As it would be written in a recipe."""
    if isinstance(default, BaseModel):
        return ""
    if isinstance(default, float):
        return f"`{default:g}`".replace("e-0", "e-")
    text = json.dumps(default, default=str)
    return f"`{text}`" if isinstance(default, str) and " " in default else f"`{text}`".replace('"', "")


def _meaning(model: type[BaseModel], name: str) -> str:
    owner = next(base for base in model.__mro__ if name in inspect.get_annotations(base))
    return _comments(inspect.getfile(owner))[owner.__name__, name]


@cache
def _comments(file: str) -> dict[tuple[str, str], str]:
    """By class and field, and empty where there is none."""
    source = Path(file).read_bytes()  # Column offsets count bytes.
    lines, found = source.splitlines(), {}
    for model in ast.parse(source).body:
        if not isinstance(model, ast.ClassDef):
            continue
        for node in model.body:
            if isinstance(node, ast.AnnAssign) and node.end_lineno:
                after, above = lines[node.end_lineno - 1][node.end_col_offset :], lines[node.lineno - 2]
                text = (after.partition(b"# type:")[0].strip() or above.strip()).decode()
                found[model.name, ast.unparse(node.target)] = text[2:] if text.startswith("# ") else ""
    return found


def _section(field: FieldInfo, keys: list[Key]) -> str:
    section, *inner = keys
    parts = [f"## {section.name}"]
    if section.values == "section":
        notes = [model.__doc__ for model in _models(field) if model.__doc__]
        off = ["Its default is `null`."] if field.default is None else []
        parts.append(" ".join([f"{section.meaning[:1].upper()}{section.meaning[1:]}.", *off, *notes]))
    if kinds_of(field):
        parts += _tagged(inner, f"{section.name}.kind", field.default.kind)
    else:
        listed = inner if section.values == "section" else keys
        rows = [[f"`{key.name}`", key.values, key.default, key.meaning] for key in listed]
        parts.append(_table(["Key", "Values", "Default", "Meaning"], rows))
    return re.sub(r"docs/(([\w-]+)\.md(#[\w-]+)?)", r"[\2](\1)", "\n\n".join(parts)) + "\n"


def _tagged(keys: list[Key], tag: str, default: str) -> list[str]:
    """The kinds, and then their keys. Kinds that agree on a key share its row."""
    kinds = [
        [f"`{key.kind}`" + " (the default)" * (key.kind == default), key.meaning]
        for key in keys
        if key.name == tag
    ]
    shared: dict[tuple[str, ...], list[str]] = {}
    for key in keys:
        if key.name != tag:
            shared.setdefault((f"`{key.name}`", key.values, key.default, key.meaning), []).append(
                str(key.kind)
            )
    rows = [
        [name, "all" if len(owners) == len(kinds) else ", ".join(owners), *rest]
        for (name, *rest), owners in shared.items()
    ]
    return [
        _table([f"`{tag}`", "Meaning"], kinds),
        _table(["Key", "Kind", "Values", "Default", "Meaning"], rows),
    ]


def _table(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows])
    return "\n".join([f"| {head} |", "|---" * len(header) + "|", *(f"| {row} |" for row in body)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
