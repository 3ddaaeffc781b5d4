"""The keys of a section that a user's own code fills."""

import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, PrivateAttr, field_validator

from raypipe.config.section import Numeral, Section

_SECRET_NAME = re.compile(
    r"((api|access|secret|private|auth|subscription)_?key|^key|^(api_|auth_|access_|hf_)?token|password|secret)$",
    re.IGNORECASE,
)
_LIKE_A_KEY = re.compile(r"sk-\S+|(?=.*\d)(?=.*[a-zA-Z])[\w-]{20,}")


class PluginFile(Section):
    kind: Literal["plugin"] = "plugin"  # your own code; see docs/extending.md
    file: str = Field(min_length=1)  # a Python file or package; the path starts from the working directory
    # What travels to the workers: the file's text, the texts of several files, or a pickled object.
    _code: str | dict[str, str] | bytes | None = PrivateAttr(None)


class PluginConfig(PluginFile):
    is_made_for_each_episode: ClassVar[bool] = False  # and otherwise once in each process

    name: str | None = None  # which class, if the file has several that fit
    options: dict[str, Any] = {}  # its constructor's arguments, which are stored and logged

    @field_validator("options")
    @classmethod
    def _are_plain(cls, options: dict[str, Any]) -> dict[str, Any]:
        return plain_options(options)


def is_secret(name: str, value: Any) -> bool:
    """Return whether an option is a secret. A name such as `answer_key` leaves that to its value."""
    is_a_key = name.lower().endswith("_key") and isinstance(value, str) and _LIKE_A_KEY.fullmatch(value)
    return bool(is_a_key or _SECRET_NAME.search(name))


def _without_secrets(command: list[str]) -> list[str]:
    for part in command:
        name, equals, value = part.partition("=")
        if (equals or name.startswith("--")) and is_secret(name.strip("-").replace("-", "_"), value):
            raise ValueError(f"{name} in `command` would be stored and logged. Pass it in a variable instead")
    return command


Command = Annotated[list[str], AfterValidator(_without_secrets)]  # a program and its arguments


def plain_options(value: Any) -> Any:
    """Return options as plain values, with numerals converted. Refuse one that holds a secret."""
    if isinstance(value, dict):
        if secret := next((name for name, item in value.items() if is_secret(str(name), item)), None):
            raise ValueError(f"{secret} would be stored and logged. Read it from the environment instead")
        return {str(key): plain_options(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_options(item) for item in value]
    if not isinstance(value, Numeral):
        return value
    if not re.match(r"0\d", value):  # With a leading zero, as in 007, it is a name.
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value)
    return str(value)
