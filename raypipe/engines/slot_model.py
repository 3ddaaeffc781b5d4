"""Runs transformers' own model code on a flat batch of tokens, with keys and values kept in slots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from raypipe.engines.admission import Reservations, SharedReservations
from raypipe.engines.backend import Backend, ServedModel, Step, Stream
from raypipe.engines.prefix_cache import PrefixCache
from raypipe.models.architectures import (
    LogitTransform,
    attention_weights,
    attention_windows,
    decoder_of,
    has_biases,
)

_MAX_SCORES = 2**26  # The most attention scores at once, where a soft cap or sinks rule out the fused kernel.
_MAX_GATHERED = (
    2**18
)  # The most slots that one attention call copies. A shared one is copied for each reader.


@dataclass(frozen=True)
class Span:
    """The tokens of one sequence to compute. `slots` covers the whole sequence, and ends with theirs."""

    tokens: list[int]
    slots: list[int]


class SlotModel(Backend):
    """A model with a cache in which each slot holds a token's keys, values and last hidden state.

    Because the hidden state is cached, a fully cached prefix is continued with no forward pass.
    """

    def __init__(self, served: ServedModel, capacity: int) -> None:
        super().__init__(served, capacity)
        model = self._model
        decoder: Any = decoder_of(model)
        decoder.set_attn_implementation("raypipe_slots")
        self._decoder = decoder
        self._head: nn.Linear = model.get_output_embeddings()
        self._transform, self._has_biases = LogitTransform.of(model.config), has_biases(model)
        self._windows = attention_windows(model.config)
        self._kv_cache: list[Annotated[Tensor, "slots kv_elements"]] = []
        weight = self._head.weight
        self._hidden: Annotated[Tensor, "slots hidden"]
        self._hidden = torch.empty(capacity, weight.shape[1], dtype=weight.dtype, device=weight.device)
        self.clear()

    def reservations(self, batch_tokens: int) -> Reservations:
        return SharedReservations(self.capacity)

    def allocate(self) -> int:
        """Take all of the cache's memory now, and return a slot's bytes. The cache must be empty."""
        self.compute([Span([0], [0])])  # Only a pass shows which layers keep keys, and how large they are.
        return sum(each[0].nbytes for each in (self._hidden, *self._kv_cache))

    def advance(self, streams: Sequence[Stream], batch_tokens: int) -> Step:
        budget, spans = batch_tokens, []
        for stream in streams:
            slots = self._slots[stream]
            if new := self._prefixes.extend(slots, stream.tokens, budget):
                spans.append(Span(stream.tokens[len(slots) - new : len(slots)], slots))
                budget -= new
        if spans:
            self.compute(spans)
        ready = [index for index, each in enumerate(streams) if len(self._slots[each]) == len(each.tokens)]
        logits = self.logits_after([self._slots[streams[index]][-1] for index in ready]) if ready else None
        return Step(batch_tokens - budget, ready, logits)

    def release(self, stream: Stream) -> None:
        self._prefixes.release(self._slots.pop(stream, []))

    def clear(self) -> None:
        self._prefixes = PrefixCache(self.capacity)
        self._slots: dict[Stream, list[int]] = defaultdict(list)

    @torch.inference_mode()
    def compute(self, spans: list[Span]) -> None:
        """Fill the spans' slots. A span may read slots that another span of the same call fills."""
        device = self._hidden.device
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for span in spans:
            start = len(span.slots) - len(span.tokens)
            tokens += span.tokens
            positions += range(start, len(span.slots))
            slots += span.slots[start:]
        new_slots = torch.tensor(slots, device=device)
        # On a CPU, the fused kernel takes up to twice as long in bf16, but it keeps the scores in fp32.
        is_fused = device.type != "cpu" or self._hidden.dtype != torch.bfloat16 or self._has_biases
        blocks = _blocks(spans, device, is_fused)
        output = self._decoder(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            use_cache=False,
            slot_plan=_Plan(self._kv_cache, self.capacity, new_slots, blocks, self._windows),
        )
        self._hidden[new_slots] = output.last_hidden_state[0]

    @torch.no_grad()
    def logits_after(self, slots: list[int]) -> Annotated[Tensor, "batch vocab"]:
        """Return the next-token logits, in fp32, for the token in each slot."""
        rows = torch.tensor(slots).to(self._hidden.device, non_blocking=True)
        return self._transform.apply_(self._head(self._hidden[rows]).float())

    def score(self, ids: list[int]) -> list[float]:
        """Return the log-probability of each token but the first. This overwrites the cache's first slots."""
        slots = list(range(len(ids) - 1))
        self.compute([Span(ids[:-1], slots)])
        return self.logits_after(slots).log_softmax(-1)[slots, ids[1:]].tolist()


@dataclass(frozen=True)
class _Layer:
    """How one layer attends."""

    kv_heads: int
    scale: float | None
    window: int | None
    cap: float | None
    sinks: Annotated[Tensor, "heads"] | None


class _Block:
    """Spans of similar length, padded so that one attention call serves them all."""

    def __init__(self, spans: list[tuple[int, Span]], device: torch.device, is_fused: bool) -> None:
        self._is_fused = is_fused
        starts = np.array([[start] for start, _ in spans])
        counts = np.array([[len(span.tokens)] for _, span in spans])
        lengths = np.array([[len(span.slots)] for _, span in spans])
        slots = np.empty((len(spans), _round_up(lengths.max(), 32)), dtype=np.int64)
        for row, (_, span) in zip(slots, spans, strict=True):
            row[: len(span.slots)] = span.slots
            row[len(span.slots) :] = span.slots[0]  # Masked, but an unwritten slot could hold NaN.
        columns = np.arange(_round_up(counts.max(), 8) if counts.max() > 1 else 1)
        offsets = np.minimum(columns, counts - 1)
        is_real = (columns < counts).ravel()
        self.slots: Annotated[Tensor, "batch kv_len"] = torch.from_numpy(slots).to(device)
        self.queries: Annotated[Tensor, "batch q_len"] = torch.from_numpy(starts + offsets).to(device)
        # The queries that are not padding, as indices into this block and into the pass's tokens.
        self.real_rows: Annotated[Tensor, "block_tokens"]
        self.real_rows = torch.from_numpy(np.flatnonzero(is_real)).to(device)
        self.real_queries: Annotated[Tensor, "block_tokens"] = self.queries.flatten()[self.real_rows]
        self._positions = torch.from_numpy(lengths - counts + offsets).to(device)
        self._masks: dict[int | None, Annotated[Tensor, "batch 1 folded_q_len kv_len"]] = {}  # by window

    def attend(
        self,
        query: Annotated[Tensor, "tokens heads head_dim"],
        cache: Annotated[Tensor, "slots kv_elements"],
        layer: _Layer,
    ) -> Annotated[Tensor, "block_tokens heads value_dim"]:
        """Return the attention output for this block's tokens, without the padding."""
        (batch, q_len), (_, heads, head_dim), kv_heads = self.queries.shape, query.shape, layer.kv_heads
        repeats, scale = heads // kv_heads, layer.scale or head_dim**-0.5
        gathered = cache.index_select(0, self.slots.flatten()).view(batch, -1, cache.shape[1])
        k, v = (
            each.unflatten(2, (kv_heads, -1)).transpose(1, 2)
            for each in gathered.tensor_split([kv_heads * head_dim], dim=2)
        )
        # Query heads that share a KV head are folded into the query axis, to avoid repeating the keys.
        q = query.index_select(0, self.queries.flatten()).view(batch, q_len, heads, head_dim)
        q = q.transpose(1, 2).reshape(batch, kv_heads, repeats * q_len, head_dim)
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window, query.dtype).repeat(1, 1, repeats, 1)
        mask = self._masks[layer.window]
        if layer.cap or layer.sinks is not None:
            output = _attend_in_fp32(q.unflatten(2, (repeats, q_len)), k, v, mask[:, :, :q_len], scale, layer)
        elif self._is_fused:
            output = scaled_dot_product_attention(q, k, v, mask, scale=layer.scale)
        else:
            scores = (k @ q.mT).mT if q_len == 1 else q @ k.mT
            output = attention_weights(scores, mask, scale) @ v
        output = output.reshape(batch, heads, q_len, -1).transpose(1, 2)
        return output.flatten(0, 1).index_select(0, self.real_rows)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Annotated[Tensor, "batch 1 q_len kv_len"]:
        keys = torch.arange(self.slots.shape[1], device=self.slots.device)
        distance = self._positions[:, None, :, None] - keys
        masked = distance < 0 if window is None else (distance < 0) | (distance >= window)
        return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _attend_in_fp32(
    q: Annotated[Tensor, "batch kv_heads repeats q_len head_dim"],
    k: Annotated[Tensor, "batch kv_heads kv_len head_dim"],
    v: Annotated[Tensor, "batch kv_heads kv_len value_dim"],
    mask: Annotated[Tensor, "batch 1 q_len kv_len"],
    scale: float,
    layer: _Layer,
) -> Annotated[Tensor, "batch kv_heads repeats q_len value_dim"]:
    """Attend with a soft cap or sinks, for as many queries at a time as `_MAX_SCORES` allows."""
    (batch, kv_heads, repeats, *_), kv_len, k = q.shape, k.shape[2], k.float()
    size, outputs = max(1, _MAX_SCORES // (batch * kv_heads * repeats * kv_len)), []
    for queries, rows in zip(q.split(size, 3), mask.split(size, 2), strict=True):
        scores = (queries.flatten(2, 3).float() @ k.mT).view(batch, kv_heads * repeats, -1, kv_len)
        weights = attention_weights(scores, rows, scale, layer.cap, layer.sinks).to(v.dtype)
        outputs.append((weights.reshape(batch, kv_heads, -1, kv_len) @ v).unflatten(2, (repeats, -1)))
    return torch.cat(outputs, 3)


def _round_up(size: int, unit: int) -> int:
    """Round up to a multiple of `unit`, because oneDNN compiles a kernel for each new shape."""
    return size + -size % unit


def _blocks(spans: list[Span], device: torch.device, is_fused: bool) -> list[_Block]:
    """Group the spans whose lengths are within the same power of two."""
    by_length: dict[int, list[tuple[int, Span]]] = defaultdict(list)
    start = 0
    for span in spans:
        by_length[len(span.tokens).bit_length()].append((start, span))
        start += len(span.tokens)
    return [_Block(part, device, is_fused) for members in by_length.values() for part in _bounded(members)]


def _bounded(members: list[tuple[int, Span]]) -> Iterator[list[tuple[int, Span]]]:
    """Split spans that would gather too many slots into parts whose contexts are of similar length."""
    if len(members) * max(len(span.slots) for _, span in members) <= _MAX_GATHERED:
        yield members
        return
    members = sorted(members, key=lambda member: len(member[1].slots), reverse=True)
    while members:
        count = max(1, _MAX_GATHERED // len(members[0][1].slots))
        yield members[:count]
        members = members[count:]


@dataclass(frozen=True)
class _Plan:
    """What the attention layers need for one forward pass."""

    kv_cache: list[Annotated[Tensor, "slots kv_elements"]]  # in the order in which a pass writes them
    capacity: int
    new_slots: Annotated[Tensor, "tokens"]
    blocks: list[_Block]
    windows: list[int | None]  # by layer
    written: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def store(
        self,
        key: Annotated[Tensor, "1 kv_heads tokens head_dim"],
        value: Annotated[Tensor, "1 kv_heads tokens value_dim"],
    ) -> Annotated[Tensor, "slots kv_elements"]:
        """Cache the keys and values, unless they are an earlier layer's, and return the cache with them."""
        for index, (earlier_key, earlier_value) in enumerate(self.written):
            if key is earlier_key and value is earlier_value:
                return self.kv_cache[index]
        entries = torch.cat([each[0].transpose(0, 1).flatten(1) for each in (key, value)], dim=1)
        if len(self.written) == len(self.kv_cache):
            self.kv_cache.append(entries.new_empty(self.capacity, entries.shape[1]))
        self.written.append((key, value))
        return self.kv_cache[len(self.written) - 1].index_copy_(0, self.new_slots, entries)


def _attention(
    module: Any,
    query: Annotated[Tensor, "1 heads tokens head_dim"],
    key: Annotated[Tensor, "1 kv_heads tokens head_dim"],
    value: Annotated[Tensor, "1 kv_heads tokens value_dim"],
    attention_mask: None,
    *,
    slot_plan: _Plan,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Annotated[Tensor, "heads"] | None = None,
    **options: Any,
) -> tuple[Annotated[Tensor, "1 tokens heads value_dim"], None]:
    """Cache the new keys and values, and attend over the cache. An `AttentionInterface` function."""
    window = options.get("sliding_window")
    if "sliding_window" not in options:  # Some models put it only in their masks.
        window = slot_plan.windows[module.layer_idx]
    cache, layer = slot_plan.store(key, value), _Layer(key.shape[1], scaling, window, softcap, s_aux)
    query = query[0].transpose(0, 1)
    output = query.new_empty(*query.shape[:2], value.shape[3])
    for block in slot_plan.blocks:
        output.index_copy_(0, block.real_queries, block.attend(query, cache, layer))
    return output[None], None


AttentionInterface.register("raypipe_slots", _attention)
