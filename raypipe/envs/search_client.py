"""Calls a search service with a deadline, retries and a cache."""

import asyncio
from collections import OrderedDict

from tenacity import AsyncRetrying, stop_after_attempt, wait_random_exponential

from raypipe.config.recipe import ToolsConfig
from raypipe.data.problem import Passage
from raypipe.envs.search import Search
from raypipe.errors import Outage
from raypipe.secrets import redact

_CACHED_QUERIES = 50_000


class SearchClient:
    """The cache holds calls, not results, so equal queries in flight share one."""

    def __init__(self, service: Search, config: ToolsConfig) -> None:
        self._service = service
        self._config = config
        self._calls: OrderedDict[str, asyncio.Task[list[Passage]]] = OrderedDict()

    async def search(self, query: str) -> list[Passage]:
        if query not in self._calls:
            self._calls[query] = asyncio.create_task(self._call(query))
            if len(self._calls) > _CACHED_QUERIES:
                self._calls.popitem(last=False)
        self._calls.move_to_end(query)
        return await asyncio.shield(self._calls[query])

    async def _call(self, query: str) -> list[Passage]:
        async def once() -> list[Passage]:
            return await asyncio.wait_for(self._service(query), self._config.timeout_s)

        attempts = self._config.attempts
        retrying = AsyncRetrying(
            stop=stop_after_attempt(attempts), wait=wait_random_exponential(0.5, 10), reraise=True
        )
        try:
            return await retrying(once)
        except Exception as error:
            self._calls.pop(query, None)
            late = f"no reply within tools.timeout_s = {self._config.timeout_s:g} s"
            cause = late if isinstance(error, TimeoutError) else repr(getattr(error, "cause", error))
            raise Outage(redact(f"the search failed {attempts} times ({cause})")) from error
