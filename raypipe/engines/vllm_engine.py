"""The vLLM engine. Unless its weights are fixed, it has none and samples nothing until its first update."""

import asyncio
import itertools
import shutil
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from raypipe.config.roles import GeneratorConfig, ModelConfig
from raypipe.engines.probe import UpdateCheck
from raypipe.engines.staging import staged
from raypipe.engines.vllm_start import cannot_run, start_vllm
from raypipe.engines.vllm_weights import CheckpointLayout, MergedWeights, is_quantized, vllm_applies_adapter
from raypipe.models.buckets import in_buckets
from raypipe.models.loading import load_meta_model
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.engine import (
    NO_WEIGHTS,
    Buckets,
    Completion,
    Probe,
    Request,
    failed_update,
    require_all,
)
from raypipe.util.errors import InputError, RunError
from raypipe.util.seeds import derive_seed

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

_Load = Callable[[], Awaitable[None]]


class VllmEngine:
    """An `Engine` on vLLM, which runs a request as one vLLM stream for each version of the weights.

    An update cancels the streams, and each request then resumes from its last token. So every token's version
    is known, a LoRA adapter can also change in flight, and nothing is sampled before the update is checked.
    An adapter that vLLM's own LoRA does not cover is merged here, and vLLM gets whole weights.
    """

    def __init__(
        self,
        model: ModelConfig,
        tokenizer: Tokenizer,
        config: GeneratorConfig,
        context: int,
        is_fixed: bool = False,
        staging_index: Path | None = None,
    ) -> None:
        """Start vLLM. The engines of a node that have one `staging_index` share their staged weights."""
        plain = model.model_copy(update={"lora": None})
        model = plain if is_fixed else model
        meta_model = load_meta_model(model, context)
        self._trained = {name for name, each in meta_model.named_parameters() if each.requires_grad}
        self._layout = CheckpointLayout(
            model.name, load_meta_model(plain, context) if model.lora else meta_model
        )
        # vLLM would run a quantized checkpoint as it is, and the learner does not.
        is_merged = (is_fixed and is_quantized(model)) or bool(
            model.lora and not vllm_applies_adapter(model, meta_model)
        )
        self._merged = MergedWeights(model, context) if is_merged else None
        self.version = 0 if is_fixed else NO_WEIGHTS
        self._tokenizer, self._model, self._context = tokenizer, model, context
        self._scratch = tempfile.TemporaryDirectory(prefix="raypipe-weights-")
        self._folder = Path(self._scratch.name)
        self._staging_index = staging_index or self._folder / self._folder.name
        self.paused_s = 0.0
        self._llm = start_vllm(
            plain if is_merged else model,
            config,
            meta_model.config,
            context,
            is_fixed and not is_merged,
            self._folder,
        )
        self._needs_base, self._has_loaded = is_fixed and is_merged, False
        self._base_load: asyncio.Task[None] | None = None
        self._counter = itertools.count(1)
        self._adapter: LoRARequest | None = None
        self._streams: set[asyncio.Task[None]] = set()
        self._is_ready = asyncio.Event()
        if is_fixed:
            self._is_ready.set()
        self._error: RunError | None = None
        self._check = UpdateCheck()

    async def generate(self, request: Request) -> Completion:
        if len(request.prompt_ids) + request.max_tokens > self._context:
            raise ValueError(f"A request exceeds env.max_context_tokens = {self._context}.")
        if self._needs_base:
            self._base_load = self._base_load or asyncio.create_task(self._load_base())
            await asyncio.shield(self._base_load)
        completion = Completion()
        while completion.finish_reason is None:
            while not self._is_ready.is_set():
                await self._is_ready.wait()
            if self._error:
                raise self._error
            stream = asyncio.create_task(self._stream(request, completion))
            self._streams.add(stream)
            stream.add_done_callback(self._streams.discard)
            try:
                await asyncio.wait([stream])
            finally:
                stream.cancel()
            if not stream.cancelled():
                stream.result()
        return completion

    async def update_weights(self, version: int, buckets: Buckets, probe: Probe | None = None) -> None:
        try:
            async with AsyncExitStack() as stack:
                load = await self._prepare(version, buckets, stack)  # Sampling goes on meanwhile.
                started = time.monotonic()
                await self._while_paused(load)
                if probe:
                    self._check.verify(version, probe, await self._score(probe.ids))
                self.version, self._error = version, None
                self._is_ready.set()
                self.paused_s += time.monotonic() - started
        except BaseException as error:
            self._error = failed_update(version)
            self._is_ready.set()
            if isinstance(error, Exception) and self._llm.errored and self.version == NO_WEIGHTS:
                # The first probe is its first real pass.
                raise cannot_run(self._model.name, error, self._folder) from error
            raise

    def close(self) -> None:
        self._llm.shutdown()
        self._scratch.cleanup()

    async def _stream(self, request: Request, completion: Completion) -> None:
        # Stop strings are matched here, not by vLLM, since one may span two streams.
        outputs = self._outputs(
            request.prompt_ids + completion.ids,
            max_tokens=request.max_tokens - len(completion.ids),
            temperature=request.temperature,
            seed=derive_seed(request.seed, len(completion.ids)),
            stop_token_ids=list(self._tokenizer.eos_ids),
            allowed_token_ids=list(request.only) or None,
            ignore_eos=True,
            logprobs=0,
        )
        async with aclosing(outputs):
            async for output in outputs:
                (new,) = output.outputs
                for token, scores in zip(new.token_ids, new.logprobs or (), strict=True):
                    completion.append(token, scores[token].logprob, self.version, request, self._tokenizer)
                    if completion.finish_reason:
                        return
        raise RunError("vLLM ended a request before its stop. run.log has what it printed.")

    async def _score(self, ids: list[int]) -> list[float]:
        (output,) = [
            each async for each in self._outputs(ids, max_tokens=1, temperature=0, prompt_logprobs=0)
        ]
        return [
            scores[token].logprob for token, scores in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        ]

    def _outputs(self, ids: list[int], **settings: Any) -> AsyncGenerator[Any, None]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.DELTA)
        request_id = str(next(self._counter))
        return self._llm.generate({"prompt_token_ids": ids}, sampling, request_id, lora_request=self._adapter)

    async def _prepare(self, version: int, buckets: Buckets, stack: AsyncExitStack) -> _Load:
        """Put the weights where vLLM's workers can read them, and return what loads them from there."""
        if not self._model.lora:
            return await self._stage(version, self._whole(version, buckets), stack)
        adapter = {name: value async for bucket in buckets for name, value in self._known(bucket).items()}
        require_all(self._trained - adapter.keys(), version)
        if self._merged:
            return await self._stage(version, _merging(self._merged, adapter), stack)
        return partial(self._load_adapter, adapter)

    async def _while_paused(self, load: _Load) -> None:
        """End the streams, and load. No new stream starts until `_is_ready` is set again."""
        self._is_ready.clear()
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)
        await self._llm.pause_generation(mode="abort", clear_cache=True)
        try:
            await load()
        finally:
            await self._llm.resume_generation()

    async def _load_base(self) -> None:
        assert self._merged
        async with AsyncExitStack() as stack:
            await (await self._stage(NO_WEIGHTS, _merging(self._merged, {}), stack))()
        self._merged = None

    def _known(self, bucket: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if (
            unknown := bucket.keys()
            - self._trained
            - (set() if self._model.lora else self._layout.buffer_names)
        ):
            raise RunError(f"The weights hold {min(unknown)}, which {self._model.name} does not train.")
        return bucket

    async def _whole(self, version: int, buckets: Buckets) -> AsyncIterator[Mapping[str, Tensor]]:
        """Yield the buckets, and then the base model's value of each buffer that they lack."""
        seen: set[str] = set()
        async for bucket in buckets:
            seen |= bucket.keys()
            yield self._known(bucket)
        require_all(self._trained - seen, version)
        yield await asyncio.to_thread(self._layout.base_buffers, self._layout.buffer_names - seen)

    async def _stage(self, version: int, buckets: Buckets, stack: AsyncExitStack) -> _Load:
        staging = staged(self._converted(buckets), self._staging_index, version)
        return partial(self._load_files, await stack.enter_async_context(staging))

    async def _converted(self, buckets: Buckets) -> AsyncIterator[dict[str, Tensor]]:
        """Yield the buckets in the checkpoint's layout. Tensors that are joined there come last, together."""
        joined: dict[str, Tensor] = {}
        async for bucket in buckets:
            joined |= {name: value for name, value in bucket.items() if self._layout.is_joined(name)}
            if others := {name: value for name, value in bucket.items() if name not in joined}:
                yield await asyncio.to_thread(self._layout.convert, others)
        if joined:
            yield await asyncio.to_thread(self._layout.convert, joined)

    async def _load_files(self, paths: list[str]) -> None:
        await self._llm.collective_rpc("begin_buckets")
        try:
            for path in paths:  # Every update has the same names, so only the first is checked.
                refused = await self._llm.collective_rpc("load_bucket", args=(path, not self._has_loaded))
                self._refuse("does not take", refused)
        finally:
            unfilled = await self._llm.collective_rpc("end_buckets")
        self._refuse("has no value for", unfilled)
        self._has_loaded = True

    async def _load_adapter(self, weights: Mapping[str, Tensor]) -> None:
        from vllm.lora.request import LoRARequest

        from raypipe.models.lora import save_adapter

        assert self._model.lora
        adapter_id = next(self._counter)  # Not the version, since a version can be loaded twice.
        folder = self._folder / str(adapter_id)
        await asyncio.to_thread(save_adapter, weights, self._model.lora, folder)
        old, self._adapter = self._adapter, LoRARequest(str(adapter_id), adapter_id, str(folder))
        await self._llm.add_lora(self._adapter)
        if old:
            await self._llm.remove_lora(old.lora_int_id)
            shutil.rmtree(old.lora_path)
        unused = await self._llm.collective_rpc("unused_adapter_layers", args=(adapter_id,))
        self._refuse("does not apply the adapter of", unused)

    def _refuse(self, fault: str, names_by_worker: list[list[str]]) -> None:
        if names := set().union(*names_by_worker):
            raise InputError(
                f"vLLM's version of {self._model.name} {fault} {min(names)}. Set generator.engine=torch."
            )


async def _merging(merged: MergedWeights, adapter: Mapping[str, Tensor]) -> AsyncIterator[dict[str, Tensor]]:
    """Yield the merged weights in buckets, each computed in a thread."""
    buckets = in_buckets(merged.tensors(adapter))
    while bucket := await asyncio.to_thread(lambda: next(buckets, None)):
        yield bucket
