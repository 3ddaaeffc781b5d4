"""What the learner tells the driver."""

from dataclasses import dataclass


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
