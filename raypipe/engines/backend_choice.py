"""Chooses the torch engine's back end: the fastest that agrees with the model's own forward pass."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from raypipe.engines.backend import Backend, ServedModel, Stream
from raypipe.engines.cache_model import CacheModel, UncachedModel
from raypipe.engines.slot_model import SlotModel
from raypipe.models.architectures import has_only_attention
from raypipe.models.miniature import miniature
from raypipe.models.trial import fault_of, plain_logprobs, raised, trial_paths
from raypipe.util.errors import InputError

_DECODED = 5  # The last tokens of each trial path, which are fed one by one and compared.
_BATCH_TOKENS = 6  # Few, so that prompts are split, and sequences join and leave at different steps.
_CACHE_SHARE = 0.8  # The rest of the spare memory is for a pass's activations and logits.


class _Option(NamedTuple):
    phrase: str
    build: Callable[[ServedModel, int], Backend]
    is_chunked: bool = False  # whether it adds several tokens at once to transformers' own cache


_OWN = "uses transformers' own cache"
_STEPWISE = ", and reads a prompt token by token past generator.batch_tokens"
_OPTIONS = (
    _Option("shares prefixes in its cache", SlotModel),
    *(
        _Option(
            f"{_OWN}, {'in batches' if is_batched else 'one sequence at a time'}"
            + ("" if is_chunked else _STEPWISE),
            partial(CacheModel, is_batched=is_batched, is_chunked=is_chunked),
            is_chunked,
        )
        for is_batched in (True, False)
        for is_chunked in (True, False)
    ),
    _Option("uses no cache, and computes a whole sequence for each token", UncachedModel),
)
_UNTRIED = "the model has no miniature"
# What went wrong on a miniature, or None, by the model's class, its config and the option.
_faults: dict[tuple[type, str, _Option], str | None] = {}


def describe_backend(model: PreTrainedModel) -> str:
    """Return a phrase that says how the torch engine will run a model, which may be on the meta device.

    Raise InputError if no back end serves it.
    """
    for option, fault in _on_miniature(model):
        if not fault:
            return option.phrase
        if fault is _UNTRIED:
            return "chooses its cache at the start, by running the model"
    raise _refusal(model, fault)


def start_backend(model: PreTrainedModel, capacity: int, gpu_memory: float | None = None) -> Backend:
    """Return the first back end that agrees on the model's miniature, and then on the model itself.

    Its cache holds `capacity` tokens. A cache of slots holds more if they fit in `gpu_memory` of its GPU.
    """
    try:
        trial = _Trial(model)
    except Exception as error:
        raise _refusal(model, raised(error)) from error
    faults: list[str] = []
    for option, fault in _on_miniature(model):
        # Some recurrent layers lose their state between chunks, which rounding in bf16 would hide.
        if not fault or (fault is _UNTRIED and not (option.is_chunked and model.dtype == torch.bfloat16)):
            fault = trial.fault(option)
        if not fault:
            if faults:
                print(f"The torch engine {option.phrase}. In a faster mode, {faults[0]}.", flush=True)
            if option.build is SlotModel and gpu_memory and (spare := spare_bytes(model.device, gpu_memory)):
                return _slots_within(spare, trial.served, capacity)
            return option.build(trial.served, capacity)
        faults.append(fault)
    raise _refusal(model, faults[-1])


def spare_bytes(device: torch.device, share: float) -> int:
    """Return how many more bytes can be taken before `share` of a GPU is full. On a CPU, return 0."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0, int(free - (1 - share) * total))


def _slots_within(spare: int, served: ServedModel, min_capacity: int) -> SlotModel:
    """Return a back end whose cache fills most of `spare` bytes, and has at least `min_capacity` slots."""
    slot_bytes = SlotModel(served, 1).allocate()
    backend = SlotModel(served, max(min_capacity, int(_CACHE_SHARE * spare / slot_bytes)))
    backend.allocate()
    return backend


def _on_miniature(model: PreTrainedModel) -> Iterator[tuple[_Option, str | None]]:
    """Yield each option with its fault on the miniature, which is built only if a verdict is not cached."""

    @cache
    def trial() -> _Trial | None:
        small = miniature(model)
        return None if small is None else _Trial(small)

    settings = model.config.to_dict()
    settings.pop("_name_or_path", None)
    # Slots hold keys and values, and no recurrent state.
    for option in _OPTIONS if has_only_attention(type(model), model.config) else _OPTIONS[1:]:
        if (key := (type(model), repr(settings), option)) not in _faults:
            _faults[key] = found.fault(option) if (found := trial()) else _UNTRIED
        yield option, _faults[key]


class _Trial:
    """A model with its plain log-probabilities on the trial paths, taken before its weights are packed."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._paths, self._dtype = trial_paths(model), model.dtype
        model.eval()
        self._expected = [each for path in self._paths for each in plain_logprobs(model, path)[-_DECODED:]]
        self.served = ServedModel(model)

    def fault(self, option: _Option) -> str | None:
        """Return how the option fails to match the plain forward pass, or None if it matches."""

        def score() -> list[float]:
            return _decode(option.build(self.served, sum(map(len, self._paths))), self._paths)

        # Damaged weights say nothing about a back end. An update replaces them, or sampling reports them.
        return fault_of(score, self._expected, self._dtype) if math.isfinite(sum(self._expected)) else None


def _decode(backend: Backend, paths: list[list[int]]) -> list[float]:
    """Return the log-probabilities of the paths' last tokens, which are fed as if they were sampled."""
    path_of = {Stream(path[:-_DECODED]): path for path in paths}
    found: dict[Stream, list[float]] = {stream: [] for stream in path_of}
    while running := [stream for stream in path_of if len(found[stream]) < _DECODED]:
        _, ready, logits = backend.advance(running, _BATCH_TOKENS)
        for index, row in zip(ready, () if logits is None else logits, strict=True):
            stream = running[index]
            stream.tokens.append(path_of[stream][len(stream.tokens)])
            found[stream].append(row.log_softmax(-1)[stream.tokens[-1]].item())
            if len(found[stream]) == _DECODED:
                backend.release(stream)
    return [each for logprobs in found.values() for each in logprobs]


def _refusal(model: PreTrainedModel, fault: str | None) -> InputError:
    return InputError(
        f"The torch engine cannot serve {model.name_or_path or type(model).__name__}. Even with no cache, "
        f"{fault}. It needs a causal language model, in which no token depends on a later one."
    )
