"""A client for an OpenAI-compatible chat endpoint, which sorts failures by what should follow them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import httpx

from raypipe.util.chat_replies import ApiError, Transient, error_in
from raypipe.util.errors import InputError, RunError, Unscored
from raypipe.util.http import new_client, parse_url, quoted, read_key, retry_after

_ROUTE = "/chat/completions"


class RefusedParameter(InputError):
    """An endpoint's refusal of one field of a request, without which it might answer."""

    parameter: str


def chat_route(url: str, section: str) -> httpx.URL:
    """Return the URL of the chat completions route, for the base URL in a recipe's `section`."""
    parsed = parse_url(url, f"{section}.url", "http://HOST:PORT/v1")
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)


@dataclass
class ChatClient:
    """Sends requests to one endpoint, once each. The caller retries those that raise Transient."""

    who: str  # what messages call the endpoint
    section: str  # the part of the recipe that has its `url`, `model`, `key_variable` and `timeout_s`
    url: str
    key_variable: str | None
    default_variable: str
    timeout_s: float
    max_pause_s: float  # A longer Retry-After ends the job.
    connections: int | None = None

    def __post_init__(self) -> None:
        self._route = chat_route(self.url, self.section)
        self._key = read_key(self.key_variable, self.default_variable, self.section)
        self._client = new_client(self.connections)
        self._not_before = 0.0  # A Retry-After holds back every request, not only the one that got it.
        # The ways to send the key, in the order to try. Azure takes keys in `api-key`, and tokens as bearers.
        self._credentials = [{"Authorization": f"Bearer {self._key}"} if self._key else {}]
        if self._key and "/deployments/" in self._route.path:
            self._credentials.insert(0, {"api-key": self._key})

    @property
    def what_to_check(self) -> str:
        variable = self.key_variable or self.default_variable
        return f"Check {self.section}.url, {self.section}.model and the key in {variable}."

    async def ask(self, body: dict[str, Any], optional: Sequence[str] = ()) -> httpx.Response:
        """Return the response to a request, if it holds no error.

        Raise Transient if another try may work, Unscored if this one request is refused, RefusedParameter if
        one of its `optional` fields is, and InputError or RunError if no request can succeed.
        """
        while (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        try:
            response = await asyncio.wait_for(self._post(body), self.timeout_s)
        except TimeoutError:
            limit = f"{self.section}.timeout_s = {self.timeout_s:g} s"
            raise Transient(f"the {self.who} took over {limit}") from None
        except httpx.HTTPError as error:
            cause = quoted(repr(error), self._key)
            raise Transient(f"the {self.who} could not be reached ({cause})") from None
        if reported := error_in(response):
            self._raise(reported, _blamed(reported, body, optional), retry_after(response.headers))
        return response

    async def close(self) -> None:
        await self._client.aclose()

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        for headers in self._credentials:
            response = await self._client.post(self._route, json=body, headers=headers)
            if response.is_success:
                self._credentials = [headers]
            if response.status_code != 401:
                break
        return response

    def _raise(self, error: ApiError, blamed: str | None, pause: float) -> NoReturn:
        who, status = self.who, error.status
        answer = f"{status} ({quoted(error.text, self._key)})"
        if error.is_flagged:
            raise Unscored(f"the {who}'s moderation refused the case with {answer}")
        if error.is_spent:
            raise RunError(f"The {who}'s quota is spent: it answered {answer}.")
        if status in (408, 409, 429) or status >= 500:
            if pause > self.max_pause_s:
                raise RunError(
                    f"The {who} answered {answer}, and asks for a pause of over {self.max_pause_s:g} s."
                )
            self._not_before = max(self._not_before, time.monotonic() + pause)
            raise Transient(f"the {who} answered {answer}")
        if blamed:
            refusal = RefusedParameter(f"The {who} answered {answer}.")
            refusal.parameter = blamed
            raise refusal
        if status in (401, 403, 404, 405) or status < 400 or error.parameter == "model":
            raise InputError(f"The {who} at {self._route!s} answered {answer}. {self.what_to_check}")
        raise Unscored(f"the {who} refused the request with {answer}")


def _blamed(error: ApiError, body: dict[str, Any], optional: Sequence[str]) -> str | None:
    """Return the optional field of the request that an error is about, if there is one."""
    # A server may quote the messages, so a word that they hold proves nothing.
    text, messages = error.text.lower(), repr(body["messages"]).lower()
    sent = (name for name in optional if name in body)
    return next((n for n in sent if error.parameter == n or (n in text and n not in messages)), None)
