"""A judge behind any OpenAI-compatible chat endpoint."""

import asyncio
import os
import time
from typing import Any

import httpx

from raypipe.config.recipe import LlmJudgeConfig
from raypipe.errors import InputError, RunError, Unscored
from raypipe.http import retry_after
from raypipe.judging.base import Case
from raypipe.judging.prompt import messages, read_verdict
from raypipe.retries import retrying
from raypipe.secrets import redact

_KEY_VARIABLE = "RAYPIPE_JUDGE_KEY"
_ROUTE = "/chat/completions"
_SHOWN_CHARACTERS = 200


class _Passing(Unscored):
    """Worth another attempt."""


def read_key(config: LlmJudgeConfig) -> str:
    """Empty for a server that needs none. OPENAI_API_KEY is read only by name: the URL may be anyone's."""
    name = config.key_variable or _KEY_VARIABLE
    key = os.environ.get(name, "").strip()
    if config.key_variable and not key:
        raise InputError(f"The variable {name}, which llm_judge.key_variable names, is not set.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The variable {name} holds a character that cannot be part of a key.")
    return key


def route(config: LlmJudgeConfig) -> httpx.URL:
    try:
        url = httpx.URL(config.url or "")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or (url.port or 0) > 65535:
        raise InputError("llm_judge.url is no address. Write it as http://HOST:PORT/v1.")
    if "***" in f"{config.url}":
        raise InputError("The secret in llm_judge.url was not stored. Give llm_judge.url again.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix(_ROUTE) + _ROUTE)


class EndpointJudge:
    def __init__(self, config: LlmJudgeConfig) -> None:
        self._config, self._url, self._key = config, route(config), read_key(config)
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,  # httpx's limits are for each read, which a slow drip never reaches.
            limits=httpx.Limits(max_connections=config.concurrency),
        )
        self._not_before = 0.0  # A Retry-After holds back every request, not only the one that got it.

    async def probability(self, case: Case) -> float:
        try:
            return float(await retrying(self._config.attempts, _Passing)(self._ask, case))
        except _Passing as error:
            raise Unscored(str(error)) from None

    async def close(self) -> None:
        await self._client.aclose()

    async def _ask(self, case: Case) -> bool:
        config = self._config
        while (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        body: dict[str, Any] = {"model": config.model, "messages": messages(case)}
        if config.temperature is not None:
            body["temperature"] = config.temperature
        try:
            response = await asyncio.wait_for(self._client.post(self._url, json=body), config.timeout_s)
        except TimeoutError:
            raise _Passing(f"the judge took over llm_judge.timeout_s = {config.timeout_s:g} s") from None
        except httpx.HTTPError as error:
            raise _Passing(f"the judge could not be reached ({self._shown(repr(error))})") from None
        self._check_status(response)
        return _verdict(response)

    def _check_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        status, said = response.status_code, self._shown(response.text)
        if status in (401, 403, 404, 405) or response.is_redirect:
            raise InputError(
                f"The judge at {redact(str(self._url))} answered {status}. Check llm_judge.url, "
                f"llm_judge.model and the key in {self._config.key_variable or _KEY_VARIABLE}. ({said})"
            )
        if status not in (408, 409, 429) and status < 500:
            raise Unscored(f"the judge refused the request with {status} ({said})")
        pause = retry_after(response.headers)
        if pause > self._config.give_up_s:
            raise RunError(f"The judge answered {status}, and asks for a pause beyond llm_judge.give_up_s.")
        self._not_before = max(self._not_before, time.monotonic() + pause)
        raise _Passing(f"the judge answered {status}")

    def _shown(self, text: str) -> str:
        """A server may repeat the key in its complaint."""
        text = text.replace("\\/", "/")
        hidden = text.replace(self._key, "***") if self._key else text
        return " ".join(redact(hidden[: 10 * _SHOWN_CHARACTERS]).split())[:_SHOWN_CHARACTERS]


def _verdict(response: httpx.Response) -> bool:
    try:
        choice = response.json()["choices"][0]
        reply, ending = choice["message"]["content"] or "", choice.get("finish_reason")
        verdict = read_verdict(reply)
    except (ValueError, LookupError, TypeError):
        raise _Passing("the judge's reply was not a chat completion") from None
    if ending in ("length", "content_filter"):
        raise _Passing("the judge's reply was cut short")
    if verdict is None:
        raise _Passing("the judge's reply was " + ("no verdict" if reply.strip() else "empty"))
    return verdict
