"""The state that lasts as long as a job: its layout, its served services, and how it shuts down."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ray.actor import ActorHandle

from actors.runtime.health import keep_alive
from actors.runtime.host import Host
from actors.runtime.interruption import Interruption
from actors.runtime.metrics import Metrics
from actors.runtime.placement import placement_error
from raypipe.launch.inputs import Inputs
from raypipe.launch.layout import Layout, Role, check_installed
from raypipe.reporting.display import Display
from raypipe.services.base import Served
from raypipe.tasks.families import make_task
from raypipe.util.concurrency import first_of, together

T = TypeVar("T")

_POLL_S = 0.2


class Job(ABC):
    """A job's driver. A subclass says where its actors and services run: on Ray, or in this process."""

    def __init__(self, inputs: Inputs, layout: Layout, name: str, display: Display) -> None:
        check_installed(layout)
        self.layout, self.name, self.display = layout, name, display
        self.metrics, self._recipe = Metrics(name), layout.recipe
        self.services = make_task(layout.recipe).services(trains=bool(inputs.train))
        self.served = {section: self._client(section) for section in layout.served}
        self.is_leaving = asyncio.Event()
        self.failure: Exception | None = None  # raised once the job has shut down
        self.has_unsaved_work: Callable[[], bool] = lambda: False
        self._names: Counter[str] = Counter()
        self._has_placed_learner = asyncio.Event()

    def run(self, work: Callable[[], Awaitable[Any]], interruption: Interruption) -> bool:
        """Start the services and do the work. Return False if the job was asked to stop first."""
        return asyncio.run(self._run(work, interruption))

    def start(self, name: str, actor_class: type[T], *arguments: Any, **options: Any) -> ActorHandle[T]:
        """Start an actor, with Ray's options. One that asks for no resources runs on the driver's node."""
        self._names[name] += 1
        if self._names[name] > 1:  # The actor that this one replaces may still hold the name.
            name += f"~{self._names[name]}"
        return self._start_actor(actor_class, arguments, options | {"name": f"{self.name}/{name}"})

    def call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Awaitable[Any]:
        """Make a blocking call in the host actor. It is made again if the host is restarted."""
        return self.host.call.options(name=what, max_task_retries=-1).remote(function, *arguments)

    async def until_served(self) -> None:
        """Wait until every served service answers."""
        await asyncio.shield(self._deployment)

    async def keep_alive(self, role: str, actor: ActorHandle[Any]) -> None:
        """Watch a stateless actor, and restart it whenever it freezes."""
        await keep_alive(
            role, actor, self._recipe.cluster.silence_s, self._recipe.run.timeout_s, self.display.note
        )

    async def until_placed(self, role: Role, label: str) -> None:
        """Wait until the role's worker has given the host this label, or raise if it finds no node."""
        seconds = self._recipe.cluster.placement_s
        try:
            async with asyncio.timeout(seconds):
                while label not in await self.host.placed.options(max_task_retries=-1).remote():
                    await asyncio.sleep(5 * _POLL_S)
        except TimeoutError:
            raise placement_error(role, seconds) from None
        finally:  # The wait is cancelled if other word from the learner comes first.
            if role is self.layout.learner:
                self._has_placed_learner.set()

    async def after_learner(
        self, placing: Awaitable[None], start_others: Callable[[], Awaitable[None]]
    ) -> None:
        """Await the learner's `placing`, and run the other roles: afterwards, if they could take its node."""
        if self.layout.learner_goes_first:
            await placing
            await start_others()
        else:
            await together([placing, start_others()])

    async def _run(self, work: Callable[[], Awaitable[Any]], interruption: Interruption) -> bool:
        recipe = self._recipe
        self.host = self.start("host", Host, max_concurrency=4, max_restarts=-1)
        if endpoint := recipe.model.endpoint:
            self.display.note(f"{self.name}: {endpoint.model}, behind an endpoint")
        else:
            self.display.note(f"{self.name}: the {recipe.generator.engine} engine, on {recipe.model.device}")
        if division := " ".join(f"{key}={value}" for key, value in self.layout.division.items()):
            self.display.note(f"The GPUs are divided as {division}")
        self.display.status(
            f"Starting the roles{', and building the index if it is new' if recipe.index else ''}"
        )
        self._deployment = asyncio.ensure_future(self._deploy())
        task = asyncio.ensure_future(
            first_of(work(), together([self._deployment, self.keep_alive("host", self.host)]))
        )
        while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
            if interruption.is_requested:
                self.is_leaving.set()
            if self.is_leaving.is_set() and not self.has_unsaved_work():
                break
        else:
            task.result()
        if self.failure:
            raise self.failure
        return not self.is_leaving.is_set()

    @abstractmethod
    def _start_actor(
        self, actor_class: type[T], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> ActorHandle[T]: ...

    @abstractmethod
    def _client(self, section: str) -> Served:
        """Return what calls one of the served services. Actors are given it before the service is up."""

    @abstractmethod
    async def _deploy(self) -> None:
        """Start the served services, and return once they all answer."""
