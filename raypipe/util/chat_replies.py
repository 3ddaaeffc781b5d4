"""Reads the reply of an OpenAI-compatible chat endpoint: its message, or else its error."""

import re
from dataclasses import dataclass
from typing import Any

import httpx

from raypipe.util.errors import Unscored

_FLAGGED = re.compile(r"(?i)flagged|moderation|guardrail|content.(policy|filter)|usage guidelines")
# Not "exceeded your current quota", which Gemini also says of its limit per minute.
_SPENT = re.compile(r"(?i)insufficient_quota|billing_hard_limit|credit balance is too low")


class Transient(Unscored):
    """A failure that is worth retrying."""


@dataclass(frozen=True)
class ApiError:
    """An error that an endpoint reported."""

    status: int
    text: str  # the message and the codes
    parameter: str | None  # the field of the request that it blames

    @property
    def is_flagged(self) -> bool:
        """Whether moderation refused this one input."""
        return self.status in (400, 403) and bool(_FLAGGED.search(self.text))

    @property
    def is_spent(self) -> bool:
        """Whether the account's credit is used up."""
        return self.status == 402 or bool(_SPENT.search(self.text))


def error_in(response: httpx.Response) -> ApiError | None:
    """Return the error in a response, or None. OpenRouter also reports errors with status 200."""
    body = _object(response)
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    error = body.get("error") or choice.get("error")
    if response.is_success and not error:
        return None
    fields = error if isinstance(error, dict) else {"message": error} if error else body
    status, code = response.status_code, str(fields.get("code"))
    if response.is_success:
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
    metadata = fields.get("metadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    parts = [
        fields.get("message") or response.text,
        *(fields.get(name) for name in ("type", "code")),
        metadata.get("raw"),  # the error of the provider behind OpenRouter
        metadata.get("error_type"),
        metadata.keys() & {"reasons", "flagged_input"} and f"flagged for {metadata.get('reasons')}",
    ]
    text = "; ".join(dict.fromkeys(str(part) for part in parts if part and part != status))
    return ApiError(status, text, fields.get("param"))


def text_in(message: dict[str, Any]) -> str:
    """Return the content of a reply's message, without any reasoning that comes in parts of another type."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def _object(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:
        return {}
    body = body[0] if isinstance(body, list) and body else body  # Gemini wraps its errors in a list.
    return body if isinstance(body, dict) else {}
