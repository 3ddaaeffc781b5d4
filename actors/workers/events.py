"""The handles and events that pass between the driver and the workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from actors.runtime.host import Host
    from actors.workers.judge import Judge
    from actors.workers.queue import Queue
    from actors.workers.tools import Tool
    from actors.workers.weights import WeightStore
    from raypipe.launch.resuming import Start
    from raypipe.reporting.traces import Trace
    from raypipe.services.base import Calls


@dataclass(frozen=True)
class GeneratorLinks:
    """The actors that a generator calls."""

    run: str
    tools: Mapping[str, Sequence["ActorHandle[Tool]"]]  # by the recipe section of their service
    store: "ActorHandle[WeightStore] | None" = None  # If None, the model is used as it is on disk.
    queue: "ActorHandle[Queue] | None" = None  # If None, the generator only evaluates.
    judges: Sequence["ActorHandle[Judge]"] = ()
    scorers: "Calls" = field(default_factory=dict)  # for the reward in evaluations


@dataclass(frozen=True)
class LearnerLinks:
    """The actors that the learner calls, and where it starts and writes."""

    run: str
    directory: str
    queue: "ActorHandle[Queue]"
    store: "ActorHandle[WeightStore]"
    start: "Start"
    host: "ActorHandle[Host]"
    label: str  # what the learner reports to the host once it has been placed


@dataclass(frozen=True)
class Status:
    """An event with a line of progress to display."""

    text: str
    is_frequent: bool = False  # whether a log may leave it out


@dataclass(frozen=True)
class Stepped:
    """An event: the weights of `step` are published. Step 0 is the model before any RL."""

    step: int
    metrics: dict[str, float]
    traces: Sequence["Trace"] = ()


@dataclass(frozen=True)
class Pinned:
    """An event: the store keeps the weights of `step` until they have been evaluated on `splits`."""

    step: int
    splits: Sequence[str]


@dataclass(frozen=True)
class Saved:
    """An event: one rank has written its files of the checkpoint of `step`, with these checksums."""

    step: int
    checksums: dict[str, int]


@dataclass(frozen=True)
class Finished:
    """An event: training is over, and no more events follow."""


Event = Status | Stepped | Pinned | Saved | Finished
