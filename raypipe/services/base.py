"""The interface of a service: a retriever, a sandbox, a judge, a reward model or a user's tool."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from raypipe.models.memory import Memory

Call = Callable[..., Awaitable[Any]]
Calls = Mapping[str, Call]  # by the recipe section that configures each service
Wait = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Resources:
    """What each replica of a service on Ray Serve asks for."""

    concurrency: int  # the calls that it takes at once
    nodes: str | None = None  # the kind of node that it computes on; None if it only waits for another server
    max_replicas: int = 1
    gpus: int = 0  # whole GPUs of its own
    device: str | None = None  # where its language model runs; on a GPU it may share with the other roles


class Service(ABC):
    """Something that a task calls while it runs.

    Until `start` it holds only settings, so it can be sent to any process. The same `start` runs in a
    command's own process, in a tool actor and in a replica on Ray Serve.
    """

    name: str  # in messages
    topic: str  # the check of `raypipe plan` that it belongs to
    # If the environment calls it, the name of the tool actors that those calls go through.
    tool: str | None = None

    @abstractmethod
    def check(self) -> str:
        """Say what is in order, for `plan` and `train`. Raise InputError if it could not start."""

    def check_node(self) -> None:
        """Raise InputError if this node, which need not be the driver's, lacks something that it needs."""
        self.check()

    def warnings(self) -> list[str]:
        """Return what `plan`, `train` and `eval` should warn of. `check` has passed."""
        return []

    @abstractmethod
    def start(self) -> Call:
        """Load it in this process, and return the function that calls it."""

    async def close(self) -> None:  # noqa: B027
        """Free what `start` took."""

    def identity(self) -> dict[str, str]:
        """Return hashes of what decides its results. They are stored, and compared on a resume."""
        return {}

    def resources(self) -> Resources | None:
        """Return what it needs on Ray Serve, or None if each tool actor starts its own copy."""
        return None

    def cpus(self) -> int:
        """Return the cores that it uses in one tool actor. With none, the actor stays beside the driver."""
        return 0

    def memory(self) -> Memory:
        """Estimate the memory of one replica, or what it adds to one tool actor."""
        return Memory(0)

    def client(self, call: Call, until_up: Wait | None = None) -> Call:
        """Wrap the started service in any deadline, retries and cache that its callers need."""
        return call

    def may_repeat(self, *arguments: Any) -> bool:
        """Return whether a call may be made again, when a crash leaves it unknown whether it took effect."""
        return True

    def routing_key(self, *arguments: Any) -> str | None:
        """Return a key that sends equal calls to the same tool actor, or None to use them in turn."""
        return None


class Served(Protocol):
    """Calls a service that was started elsewhere."""

    async def __call__(self, *arguments: Any) -> Any: ...

    async def until_up(self) -> None:
        """Wait until it can answer. Loading a model or an index is no failure of the call that waits."""


def tools_of(services: Mapping[str, Service]) -> dict[str, Service]:
    """Return the services that the environment calls."""
    return {section: service for section, service in services.items() if service.tool}


@asynccontextmanager
async def running(services: Mapping[str, Service]) -> AsyncIterator[Calls]:
    """Start services in this process, and close them afterwards."""
    async with AsyncExitStack() as stack:
        calls = {}
        for section, service in services.items():
            calls[section] = service.client(service.start())
            stack.push_async_callback(service.close)
        yield calls
