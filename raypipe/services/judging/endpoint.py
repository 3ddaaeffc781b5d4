"""A judge behind any OpenAI-compatible chat endpoint."""

import asyncio
from typing import Any

import httpx

from raypipe.config.roles import JUDGE_KEY, LlmJudgeConfig
from raypipe.protocols.judge import Case
from raypipe.services.judging.prompt import messages, read_verdict
from raypipe.util.chat_client import ChatClient, RefusedParameter, chat_route
from raypipe.util.chat_replies import Transient, text_in
from raypipe.util.errors import InputError, RunError, Unscored
from raypipe.util.http import read_key
from raypipe.util.retries import retrying

_TRIAL = Case("What is the capital of Italy?", ("Rome",), "Roma")
_TRIAL_TIMEOUT_S = 20


def judge_key(config: LlmJudgeConfig) -> str:
    return read_key(config.key_variable, JUDGE_KEY, "llm_judge")


def route(config: LlmJudgeConfig) -> httpx.URL:
    """Return the URL of the endpoint's chat completions route."""
    return chat_route(config.url or "", "llm_judge")


class EndpointJudge:
    """A judge backend that asks a chat endpoint for a written verdict, so its probability is 0 or 1."""

    def __init__(self, config: LlmJudgeConfig) -> None:
        self._config = config
        self._client = ChatClient(
            "judge",
            "llm_judge",
            config.url or "",
            config.key_variable,
            JUDGE_KEY,
            config.timeout_s,
            config.give_up_s,
            config.concurrency,
        )

    async def probability(self, case: Case) -> float:
        try:
            return float(await retrying(self._config.attempts, Transient)(self._ask, case))
        except Transient as error:
            raise Unscored(str(error)) from None

    async def trial(self) -> str | None:
        """Ask about one harmless case, and return why it got no verdict, or None if it got one.

        Raise InputError if the endpoint refuses it, since only the settings can be to blame.
        """
        try:
            await asyncio.wait_for(self._ask(_TRIAL), _TRIAL_TIMEOUT_S)
        except TimeoutError:
            return f"the judge took over {_TRIAL_TIMEOUT_S} s"
        except Transient as error:
            return str(error)
        except Unscored as error:
            raise InputError(f"On a trial case, {error}. {self._client.what_to_check}") from None
        except RunError as error:
            raise InputError(str(error)) from None
        return None

    async def close(self) -> None:
        await self._client.close()

    async def _ask(self, case: Case) -> bool:
        body: dict[str, Any] = {"model": self._config.model, "messages": messages(case)}
        if self._config.temperature is not None:
            body["temperature"] = self._config.temperature
        try:
            return _verdict_in(await self._client.ask(body, ["temperature"]))
        except RefusedParameter as error:
            raise InputError(f"{error} Set llm_judge.temperature=null.") from None


def _verdict_in(response: httpx.Response) -> bool:
    """Return the verdict in a chat completion. Raise Transient if it has none."""
    try:
        choice = response.json()["choices"][0]
        reply, finish_reason = text_in(choice["message"]), choice.get("finish_reason")
        verdict = read_verdict(reply)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Transient("the judge's reply was not a chat completion") from None
    if finish_reason in ("length", "model_length", "content_filter", "error"):
        raise Transient("the judge's reply was cut short")
    if verdict is None:
        raise Transient("the judge's reply was " + ("no verdict" if reply.strip() else "empty"))
    return verdict
