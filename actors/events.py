"""What passes between the driver and the learner."""

from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True)
class LearnerLinks:
    """The learner's ways to the rest of the run."""

    directory: str
    queue: Any
    store: Any
    events: Any
    demonstrations: ray.ObjectRef | None


@dataclass(frozen=True)
class Status:
    text: str


@dataclass(frozen=True)
class Stepped:
    """Weights `step` are published. Step 0 is the model before any RL."""

    step: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Pinned:
    """The store keeps these weights until they have been evaluated."""

    step: int


@dataclass(frozen=True)
class Finished:
    pass


Event = Status | Stepped | Pinned | Finished
