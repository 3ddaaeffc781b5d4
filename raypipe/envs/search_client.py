"""Calls a search service with a deadline, retries and a cache."""

import asyncio

from raypipe.config.recipe import ToolsConfig
from raypipe.data.problem import Passage
from raypipe.envs.search import Search
from raypipe.errors import Outage
from raypipe.retries import retrying
from raypipe.secrets import redact
from raypipe.shared_calls import SharedCalls


class SearchClient:
    def __init__(self, service: Search, config: ToolsConfig) -> None:
        self._service = service
        self._config = config
        self._calls = SharedCalls(self._call)

    async def search(self, query: str) -> list[Passage]:
        return await self._calls(query)

    async def _call(self, query: str) -> list[Passage]:
        async def once() -> list[Passage]:
            return await asyncio.wait_for(self._service(query), self._config.timeout_s)

        attempts = self._config.attempts
        try:
            return await retrying(attempts)(once)
        except Exception as error:
            late = f"no reply within tools.timeout_s = {self._config.timeout_s:g} s"
            cause = late if isinstance(error, TimeoutError) else repr(getattr(error, "cause", error))
            raise Outage(redact(f"the search failed {attempts} times ({cause})")) from error
