"""Runs a model's own forward pass, with transformers' own cache or with none."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from raypipe.engines.admission import Reservations, SeparateReservations
from raypipe.engines.backend import Backend, ServedModel, Step, Stream
from raypipe.engines.cache_batching import has_keys, join_rows, state_bytes
from raypipe.models.architectures import decoder_of, plain_attention
from raypipe.models.shapes import kv_elements_per_token

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")


class UncachedModel(Backend):
    """A model that computes a whole sequence again for each new token."""

    def __init__(self, served: ServedModel, capacity: int) -> None:
        super().__init__(served, capacity)
        self._arguments = inspect.signature(self._model.forward).parameters
        decoder: Any = decoder_of(self._model)
        decoder.set_attn_implementation(plain_attention(self._model))

    @torch.inference_mode()
    def advance(self, streams: Sequence[Stream], batch_tokens: int) -> Step:
        outputs = (self._forward([each.tokens], use_cache=False, logits_to_keep=1) for each in streams)
        logits = {index: _last_logits(output)[0] for index, output in enumerate(outputs)}
        return _step(sum(len(each.tokens) for each in streams), logits)

    def release(self, stream: Stream) -> None:
        """Do nothing, since nothing is cached."""

    def clear(self) -> None:
        """Do nothing, since nothing is cached."""

    @torch.inference_mode()
    def score(self, ids: list[int]) -> list[float]:
        logprobs = self._forward([ids[:-1]], use_cache=False).logits[0].float().log_softmax(-1)
        scores: list[float] = logprobs[range(len(ids) - 1), ids[1:]].tolist()
        return scores

    def _forward(self, ids: list[list[int]], **options: Any) -> Any:
        """Run the model with those of the options that it has."""
        known = {name: value for name, value in options.items() if name in self._arguments}
        return self._model(input_ids=torch.tensor(ids, device=self._model.device), **known)


class _Row(NamedTuple):
    """Where a stream's first `length` tokens are cached."""

    cache: Any = None
    row: int = 0
    length: int = 0


class CacheModel(UncachedModel):
    """A model with transformers' own cache. Each prompt is computed alone, so that it needs no padding.

    With `is_batched`, the sequences then decode together in one cache. Without `is_chunked`, a prompt's
    tokens after its first pass go in one by one: some recurrent layers forget their state if given several.
    """

    def __init__(self, served: ServedModel, capacity: int, is_batched: bool, is_chunked: bool) -> None:
        super().__init__(served, capacity)
        self._is_batched, self._is_chunked = is_batched, is_chunked
        self._cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "")
        if not self._cache_name:
            raise TypeError("the model takes no cache")
        decoder: Any = decoder_of(self._model)
        text = self._model.config.get_text_config()
        # transformers' SDPA ignores a soft cap on the scores.
        if decoder._supports_sdpa and not getattr(text, "attn_logit_softcapping", None):
            decoder.set_attn_implementation("sdpa")
        self._rows: dict[Stream, _Row] = {}
        self._batch: list[Stream] = []  # The streams of the batch's cache, in the order of its rows.
        self._state_tokens = self._measure_state()

    def reservations(self, batch_tokens: int) -> Reservations:
        return SeparateReservations(
            self.capacity, self._state_tokens, batch_tokens if self._is_batched else None
        )

    @torch.inference_mode()
    def advance(self, streams: Sequence[Stream], batch_tokens: int) -> Step:
        decoding = [each for each in streams if self._is_decoding(each)]
        prompts = [each for each in streams if not self._is_decoding(each)]
        logits: dict[Stream, Annotated[Tensor, "vocab"]] = {}
        if decoding and self._is_batched:
            logits |= self._compute(self._as_batch(decoding), 1)
        else:
            self._batch = []
            for stream in decoding:
                logits |= self._compute([stream], 1)
        prefilled = 0
        for stream in prompts:
            if prefilled < batch_tokens and stream not in logits:
                count = min(self._uncached(stream), batch_tokens)
                logits |= self._compute([stream], count)
                prefilled += count
                if (
                    self._is_batched and stream in logits
                ):  # Joining the batch will copy the row for each twin.
                    for twin in (each for each in prompts if each.tokens == stream.tokens):
                        self._rows[twin], logits[twin] = self._rows[stream], logits[stream]
        ready = {index: logits[each] for index, each in enumerate(streams) if each in logits}
        return _step(len(decoding) + prefilled, ready)

    def release(self, stream: Stream) -> None:
        self._rows.pop(stream, None)

    def clear(self) -> None:
        self._rows, self._batch = {}, []

    def _uncached(self, stream: Stream) -> int:
        return len(stream.tokens) - self._rows.get(stream, _Row()).length

    def _is_decoding(self, stream: Stream) -> bool:
        return stream in self._rows and (self._uncached(stream) == 1 or not self._is_chunked)

    def _as_batch(self, streams: list[Stream]) -> list[Stream]:
        """Move the streams into one cache that holds no others, and return them in the order of its rows."""
        if set(streams) != set(self._batch):
            by_cache: dict[Any, list[Stream]] = defaultdict(list)
            for stream in streams:
                by_cache[self._rows[stream].cache].append(stream)
            rows = {cache: [self._rows[each].row for each in members] for cache, members in by_cache.items()}
            joined = join_rows(rows, max(self._rows[each].length for each in streams))
            self._batch = [stream for members in by_cache.values() for stream in members]
            for row, stream in enumerate(self._batch):
                self._rows[stream] = _Row(joined, row, self._rows[stream].length)
        return self._batch

    def _compute(self, streams: list[Stream], count: int) -> dict[Stream, Annotated[Tensor, "vocab"]]:
        """Add `count` tokens of each stream to their one cache, and return the finished ones' logits."""
        rows, device = [self._rows.get(stream, _Row()) for stream in streams], self._model.device
        cache, lengths = rows[0].cache, [row.length for row in rows]
        starts, mask = torch.tensor(lengths, device=device)[:, None], None
        if min(lengths) < max(lengths) and has_keys(cache):
            mask = (torch.arange(max(lengths) + count, device=device) >= max(lengths) - starts).long()
        output = self._forward(
            [stream.tokens[start : start + count] for stream, start in zip(streams, lengths, strict=True)],
            attention_mask=mask,
            position_ids=starts + torch.arange(count, device=device),
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: cache},
        )
        if (cache := output.get(self._cache_name)) is None:
            raise TypeError("the model returns no cache")
        for row, stream in enumerate(streams):
            self._rows[stream] = _Row(cache, row, lengths[row] + count)
        found = zip(streams, _last_logits(output), strict=True)
        return {stream: logits for stream, logits in found if not self._uncached(stream)}

    @torch.inference_mode()
    def _measure_state(self) -> int:
        """Return how many tokens' keys and values take the memory of one sequence's recurrent state."""
        self._compute([stream := Stream([0, 0])], 2)
        text = self._model.config.get_text_config()
        elements = kv_elements_per_token(text) or 2 * text.hidden_size * text.num_hidden_layers
        return int(state_bytes(self._rows.pop(stream).cache) // (elements * self._model.dtype.itemsize))


def _last_logits(output: Any) -> Annotated[Tensor, "batch vocab"]:
    """Return a copy, so that the other tokens' logits are freed if the model has computed them."""
    logits: Tensor = output.logits[:, -1].to(torch.float32, copy=True)
    return logits


def _step(computed_tokens: int, logits: dict[int, Annotated[Tensor, "vocab"]]) -> Step:
    with torch.inference_mode(False):  # The caller changes the logits in place.
        return Step(computed_tokens, list(logits), torch.stack(list(logits.values())) if logits else None)
