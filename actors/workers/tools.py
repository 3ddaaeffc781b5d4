"""A tool actor: it stands between the generators and a service, and holds its deadline, retries and cache."""

import asyncio
import copy
import itertools
import socket
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ray.actor import ActorHandle

from actors.runtime.health import retry_on_actor_death, until_up
from actors.runtime.metrics import Metrics
from actors.runtime.waiting import within
from raypipe.services.base import Call, Served, Service
from raypipe.util.errors import InputError
from raypipe.util.streams import redact_streams


class Tool:
    """An actor that calls a service on Ray Serve, or else a copy of it that the actor starts itself."""

    def __init__(self, run: str, service: Service, served: Served | None = None) -> None:
        redact_streams()
        self._metrics = Metrics(run)
        service = self._service = copy.copy(service)  # In one process, several tools are given the same one.
        self._is_its_own = served is None
        self._call = service.client(served, served.until_up) if served else service.client(service.start())

    async def call(self, *arguments: Any) -> Any:
        started = time.monotonic()
        try:
            return await self._call(*arguments)
        finally:
            self._metrics.tool_call(time.monotonic() - started)

    async def close(self) -> None:
        if self._is_its_own:
            await self._service.close()


class SpreadTool(Tool):
    """A tool actor on any node. It takes no call before it has checked that its service works there."""

    def __init__(self, run: str, service: Service) -> None:
        redact_streams()
        self._fault: InputError | None = None
        try:
            with ThreadPoolExecutor(1) as thread:  # A check may run an event loop of its own.
                thread.submit(service.check_node).result()
            super().__init__(run, service)
        except InputError as error:  # Ray would report an error in a constructor as a crash.
            node = f"{socket.gethostname()}, where tools.spread put it"
            self._fault = InputError(f"The {service.name} cannot run on the node {node}. {error}")

    async def check(self) -> None:
        """Raise InputError if the service cannot run on this node."""
        if self._fault:
            raise self._fault

    async def call(self, *arguments: Any) -> Any:
        await self.check()
        return await super().call(*arguments)


def call_through(tools: Sequence[ActorHandle[Tool]], service: Service, seconds: float) -> Call:
    """Return the function by which an environment calls a service, through its tool actors."""
    router = _Router(tools)
    role = service.name if service.tool == service.name else f"{service.tool} tool"

    async def call(*arguments: Any) -> Any:
        send = partial(router.call, service.routing_key(*arguments), arguments)
        tries = 2 if service.may_repeat(*arguments) else 1
        return await within(seconds, f"a {role}", retry_on_actor_death(role, send, router.recover, tries))

    return call


class _Router:
    """Chooses a tool actor for each call. It avoids those that are down, since a new node takes minutes."""

    def __init__(self, tools: Sequence[ActorHandle[Tool]]) -> None:
        self._tools, self._turns = tools, itertools.count()
        self._pings: dict[int, asyncio.Future[None]] = {}

    async def call(self, key: str | None, arguments: tuple[Any, ...]) -> Any:
        """Call the tool that `key` belongs to if it is up, or with no key, the next in turn."""
        up = await self._up()
        turn = next(self._turns) if key is None else zlib.crc32(key.encode())
        own = turn % len(self._tools)
        index = own if key is not None and own in up else up[turn % len(up)]
        return await self._tools[index].call.remote(*arguments)

    async def recover(self) -> None:
        """After a crash, ping every tool, since a lost node takes several. Wait until one answers."""
        for index, tool in enumerate(self._tools):
            if index not in self._pings or self._pings[index].done():
                self._pings[index] = asyncio.ensure_future(until_up(tool))
        await self._up()

    async def _up(self) -> list[int]:
        while True:
            for index in [index for index, ping in self._pings.items() if ping.done()]:
                self._pings[index].result()  # It raises if the actor will never be restarted.
                del self._pings[index]
            if up := [index for index in range(len(self._tools)) if index not in self._pings]:
                return up
            await asyncio.wait(self._pings.values(), return_when=asyncio.FIRST_COMPLETED)
