"""What the torch engine's scheduler asks of a way to run a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from raypipe.engines.admission import Reservations, SeparateReservations
from raypipe.engines.packed_linear import pack_linears
from raypipe.models.architectures import adapted_parameters


class ServedModel:
    """A model that is frozen and packed for inference, and whose weights can be replaced."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.trained = frozenset(name for name, value in model.named_parameters() if value.requires_grad)
        self.model = model.eval().requires_grad_(False)
        # Keyed by identity, since a tied output layer has no name of its own.
        self._packed = {id(linear.weight): linear for linear in pack_linears(model)}
        self._parameters = {name: value for name, value in model.named_parameters() if name in self.trained}
        self._wrappers = adapted_parameters(model)
        for wrapper in self._wrappers:  # Adapting every expert takes far longer than a step, which uses few.
            wrapper.adapted_weight = cache(wrapper.adapted_weight)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named buffers and trained parameters, with their packed copies."""
        for wrapper in self._wrappers:
            wrapper.adapted_weight.cache_clear()
        for name, value in weights.items():
            target = self._parameters[name] if name in self.trained else self.model.get_buffer(name)
            if linear := self._packed.get(id(target)):
                linear.load(value)
            else:
                target.copy_(value)


class Stream:
    """A sequence that grows by a token each time that a step gives its logits."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = list(tokens)


class Step(NamedTuple):
    """How many tokens a step computed, and the next-token logits, in fp32, of the streams that it finished.

    `ready` holds those streams' indices. If it is empty, `logits` is None.
    """

    computed_tokens: int
    ready: list[int]
    logits: Annotated[Tensor, "ready vocab"] | None


class Backend(ABC):
    """A way to run a model on growing sequences, in a cache of `capacity` tokens."""

    def __init__(self, served: ServedModel, capacity: int) -> None:
        self._served, self._model, self.capacity = served, served.model, capacity

    @property
    def parameter_names(self) -> set[str]:
        """Return the names that an update must hold. It may also hold buffers."""
        return set(self._served.trained)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named weights. The caller must then `clear` the cache."""
        self._served.load(weights)

    def reservations(self, batch_tokens: int) -> Reservations:
        """Return an empty account of the cache's room, which says what can run together."""
        return SeparateReservations(self.capacity)

    @abstractmethod
    def advance(self, streams: Sequence[Stream], batch_tokens: int) -> Step:
        """Compute some of the streams' uncached tokens, about `batch_tokens` of them, earliest first."""

    @abstractmethod
    def release(self, stream: Stream) -> None:
        """Give back the room of a stream that has ended."""

    @abstractmethod
    def clear(self) -> None:
        """Empty the cache."""

    @abstractmethod
    def score(self, ids: list[int]) -> list[float]:
        """Return the log-probability of each token but the first. The caller must then `clear` the cache."""
