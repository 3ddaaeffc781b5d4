"""A job whose actors run on Ray, and whose services run on Ray Serve."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import ray
from ray.actor import ActorHandle

from actors.driver.job import Job
from actors.runtime.cluster import is_local
from actors.runtime.host import Host
from actors.runtime.interruption import Interruption
from actors.runtime.nodes import describe_cluster
from actors.runtime.patches import delete_application
from actors.runtime.placement import on_driver_node
from actors.runtime.waiting import within
from actors.serve.client import ServeClient
from raypipe.commands import capacity
from raypipe.config.roles import ClusterConfig
from raypipe.launch.inputs import Inputs
from raypipe.launch.layout import Role
from raypipe.launch.nodes import Cluster, lay_out_on
from raypipe.reporting.display import Display
from raypipe.services.base import Service
from raypipe.util.concurrency import first_of, together
from raypipe.util.errors import InputError

T = TypeVar("T")


class RayJob(Job):
    """A job on the Ray cluster that this process is connected to."""

    def __init__(self, inputs: Inputs, name: str, display: Display, owns_cluster: bool) -> None:
        cluster = describe_cluster(is_local())
        super().__init__(inputs, lay_out_on(inputs.recipe, cluster, bool(inputs.train)), name, display)
        self._owns_cluster = owns_cluster
        if inputs.train:
            self._check_capacity(cluster)

    def run(self, work: Callable[[], Awaitable[Any]], interruption: Interruption) -> bool:
        try:
            return super().run(work, interruption)
        finally:
            if hasattr(self, "host"):
                ray.kill(self.host)
            if not self._owns_cluster:
                self._delete_applications(interruption)

    def _check_capacity(self, cluster: Cluster) -> None:
        """Warn of GPUs or an object store that are too small for the model."""
        if not (model := capacity.size_unless_small(self._recipe)):
            return
        warnings = capacity.gpu_warnings(self.layout, model, cluster)
        try:
            capacity.check_object_store(self.layout, model, cluster)
            warnings += capacity.store_warnings(self.layout, model, cluster)
        except InputError as error:  # It fails a plan, but a run that spills to disk is only slow.
            warnings.append(str(error))
        for warning in warnings:
            self.display.note(f"Warning: {warning}")

    def _delete_applications(self, interruption: Interruption) -> None:
        for application in map(self._application, self.served):
            try:  # Do not wait after a signal: `ray job stop` leaves only seconds.
                delete_application(application, wait=not interruption.is_requested)
            except Exception as error:  # A failed clean-up must not hide why the run ended.
                self.display.note(f"The Serve application {application} could not be deleted: {error}")

    def _start_actor(
        self, actor_class: type[T], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> ActorHandle[T]:
        place = {} if "num_cpus" in options else on_driver_node()
        return cast(ActorHandle[T], ray.remote(actor_class).options(**place | options).remote(*arguments))

    def _client(self, section: str) -> ServeClient:
        return ServeClient(
            self._application(section), self.services[section].name, self._recipe.run.timeout_s
        )

    async def _deploy(self) -> None:
        if not (roles := self.layout.served):
            return
        if self.layout.learner_goes_first and any(role.gpus for role in roles.values()):
            await self._has_placed_learner.wait()
        what = " and ".join(f"the {role.name}" for role in roles.values())
        applications = {
            self._application(section): (self.services[section], role) for section, role in roles.items()
        }
        starting = self.call(
            f"start {what}", _start_applications, applications, self._recipe.cluster, self.host
        )
        placing = [self.until_placed(role, role.name) for role in roles.values()]
        # A restarted host forgets placements, so a finished start is enough without them.
        started = first_of(starting, together([starting, *placing]))
        await within(self._recipe.run.timeout_s, f"{what} to start", started)

    def _application(self, section: str) -> str:
        return f"{self.name}-{section}"


def _start_applications(
    applications: dict[str, tuple[Service, Role]], cluster: ClusterConfig, host: ActorHandle[Host]
) -> None:
    # Imported here, in the host, since Serve takes seconds to import.
    from actors.serve.deployment import deploy
    from actors.serve.replica import service_application

    deploy(
        [service_application(name, *each, cluster.scale_s, host) for name, each in applications.items()],
        cluster.silence_s,
    )
