"""What every engine offers."""

from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop: tuple[str, ...] = ()


@dataclass
class Completion:
    """The sampled ids, each with its log-probability after temperature and its weights' version.

    The token that ends it is kept whole, be it an end-of-text token or the one that completes a stop.
    """

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "eos" or "length"


class Engine(Protocol):
    version: int

    async def generate(self, request: Request) -> Completion: ...

    async def update_weights(self, version: int, buckets: AsyncIterable[Mapping[str, "Tensor"]]) -> None:
        """Replace every parameter. Requests in flight go on under the new weights alone."""
