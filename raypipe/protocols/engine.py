"""The interface of an inference engine, with its requests and results."""

from collections.abc import AsyncIterable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from raypipe.util.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

    from raypipe.models.tokenizer import Tokenizer

NO_WEIGHTS = -1  # The version of an engine that has had no update yet.


@dataclass(frozen=True)
class Probe:
    """A token sequence for checking a weight update.

    `logprobs` holds the learner's log-probability of each token but the first, at temperature 1.
    """

    ids: list[int]
    logprobs: list[float]
    # Over three times the most that bf16 rounding gave a real model: see docs/results.md.
    max_gap: float = 0.2


@dataclass(frozen=True)
class Request:
    """A prompt to continue, with its sampling parameters."""

    prompt_ids: list[int]
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    stop: tuple[str, ...] = ()
    only: tuple[int, ...] = ()  # If given, the distribution is renormalized over these tokens.
    # Is called with each token but the last, as soon as that is sampled, perhaps in another thread.
    on_token: Callable[[int], object] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not self.prompt_ids or self.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for one token.")


@dataclass
class Completion:
    """The sampled ids, each with its log-probability after temperature and the version of its weights.

    The last token is kept whole, whether it is an end-of-text token or completes a stop string.
    """

    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "eos" or "length"

    def append(
        self, token: int, logprob: float, version: int, request: Request, tokenizer: "Tokenizer"
    ) -> None:
        """Add a sampled token, and set `finish_reason` if it ends the completion."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if token in tokenizer.eos_ids:
            self.finish_reason = "eos"
        elif request.stop and self._has_stopped(request, tokenizer):
            self.finish_reason = "stop"
        elif len(self.ids) == request.max_tokens:
            self.finish_reason = "length"
        elif request.on_token:
            request.on_token(token)

    def _has_stopped(self, request: Request, tokenizer: "Tokenizer") -> bool:
        # A token is at least a byte, so a stop that has just been completed lies within this tail.
        tail = tokenizer.decode(self.ids[-max(len(stop.encode()) for stop in request.stop) :])
        found = (stop for stop in request.stop if stop in tail)
        return not all(tokenizer.is_only_in_thought(stop, request.prompt_ids, self.ids) for stop in found)


Buckets = AsyncIterable[Mapping[str, "Tensor"]]


class Engine(Protocol):
    """A sampler whose weights can be replaced while requests are in flight."""

    version: int
    paused_s: float  # how long all updates so far have kept it from sampling

    async def generate(self, request: Request) -> Completion: ...

    async def update_weights(self, version: int, buckets: Buckets, probe: Probe | None = None) -> None:
        """Replace every trained parameter. Requests in flight continue with only the new weights.

        Raise if a parameter is missing, or if the engine then disagrees with the probe. After that, every
        request raises until an update succeeds.
        """

    def close(self) -> None: ...


def failed_update(version: int) -> RunError:
    """Return the error that requests raise after a failed update."""
    return RunError(f"The engine's update to weights {version} failed.")


def require_all(missing: set[str], version: int) -> None:
    """Raise RunError if an update left any parameter out."""
    if missing:
        raise RunError(f"Weights {version} lack {len(missing)} parameters, such as {min(missing)}.")
