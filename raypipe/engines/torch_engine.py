"""The torch engine: continuous batching over the back end that suits the model, on a CPU or a GPU."""

import asyncio
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from raypipe.engines.backend import Stream
from raypipe.engines.backend_choice import start_backend
from raypipe.engines.probe import UpdateCheck
from raypipe.engines.sampling import restrict, sample
from raypipe.protocols.engine import Buckets, Completion, Probe, Request, failed_update, require_all

if TYPE_CHECKING:  # The GPU tests run where only torch and transformers are installed.
    from raypipe.config.roles import GeneratorConfig
    from raypipe.models.tokenizer import Tokenizer


class _Sequence(Stream):
    """The state of one request, from its arrival until it finishes."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.prompt_ids)
        self.request = request
        self.prompt = tuple(request.prompt_ids)
        self.random = random.Random(request.seed)
        self.completion = Completion()
        self.result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()


class TorchEngine:
    """An `Engine` in plain torch. Requests join and leave, and weights change, between forward passes."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: "Tokenizer",
        config: "GeneratorConfig",
        version: int = 0,
        is_exact: bool = False,
    ) -> None:
        """Serve `model` as weights `version`.

        With `is_exact`, requests run one at a time from an empty cache, because batching and caching both
        affect rounding.
        """
        self._is_exact = is_exact
        self.version = version
        self.computed_tokens = 0
        self.paused_s = 0.0
        self._tokenizer = tokenizer
        self._config = config
        self._backend = start_backend(model, config.cache_tokens, None if is_exact else config.gpu_memory)
        self.cache_tokens = self._backend.capacity
        self._reserved = self._backend.reservations(config.batch_tokens)
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._step_lock = asyncio.Lock()
        self._worker = ThreadPoolExecutor(1)  # Keeps the event loop free for tool calls.
        self._loop: asyncio.Task[None] | None = None
        self._error: BaseException | None = None
        self._check = UpdateCheck()

    async def generate(self, request: Request) -> Completion:
        if (length := len(request.prompt_ids) + request.max_tokens) > self.cache_tokens:
            raise ValueError(f"A request of {length} tokens exceeds generator.cache_tokens.")
        sequence = _Sequence(request)
        self._waiting.append(sequence)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._serve())
        return await sequence.result

    async def update_weights(self, version: int, buckets: Buckets, probe: Probe | None = None) -> None:
        async with self._step_lock:
            started, self._error = time.monotonic(), failed_update(version)
            missing = self._backend.parameter_names
            async for bucket in buckets:
                await asyncio.wrap_future(self._worker.submit(self._backend.load, bucket))
                missing -= bucket.keys()
            require_all(missing, version)
            if probe:
                scores = await asyncio.wrap_future(self._worker.submit(self._backend.score, probe.ids))
                self._check.verify(version, probe, scores)
            self._backend.clear()
            self.version, self._error = version, None
            self.paused_s += time.monotonic() - started

    def close(self) -> None:
        self._worker.shutdown(wait=False)

    async def _serve(self) -> None:
        while self._waiting or self._running:
            async with self._step_lock:
                try:
                    if self._error:
                        raise self._error
                    self._admit()
                    await asyncio.wrap_future(self._worker.submit(self._step))
                    self._retire()
                except Exception as error:
                    self._fail(error)

    def _admit(self) -> None:
        """Move waiting requests into the running batch, in order, while the cache has room."""
        self._waiting = deque(sequence for sequence in self._waiting if not sequence.result.cancelled())
        if self._is_exact and not self._running:
            self._backend.clear()
        while self._waiting and not (self._is_exact and self._running):
            if not self._reserved.add(self._waiting[0].prompt, self._waiting[0].request.max_tokens):
                return
            self._running.append(self._waiting.popleft())

    def _step(self) -> None:
        """Compute some of the uncached tokens, then sample for each fully cached sequence."""
        computed_tokens, indices, logits = self._backend.advance(self._running, self._config.batch_tokens)
        self.computed_tokens += computed_tokens
        if logits is not None:
            ready = [self._running[index] for index in indices]
            tokens, logprobs = sample(
                restrict(logits, [sequence.request.only for sequence in ready]),
                [sequence.request.temperature for sequence in ready],
                [sequence.random.random() for sequence in ready],
            )
            for sequence, token, logprob in zip(ready, tokens, logprobs, strict=True):
                sequence.tokens.append(token)
                sequence.completion.append(token, logprob, self.version, sequence.request, self._tokenizer)

    def _retire(self) -> None:
        for sequence in self._running:
            if sequence.completion.finish_reason and not sequence.result.done():
                sequence.result.set_result(sequence.completion)
            if sequence.result.done():  # Finished, or cancelled by its caller.
                self._backend.release(sequence)
                self._reserved.remove(sequence.prompt, sequence.request.max_tokens)
        self._running = [sequence for sequence in self._running if not sequence.result.done()]

    def _fail(self, error: Exception) -> None:
        for sequence in (*self._running, *self._waiting):
            if not sequence.result.done():
                sequence.result.set_exception(error)
        self._running, self._waiting = [], deque()
        self._reserved = self._backend.reservations(self._config.batch_tokens)
        self._backend.clear()  # The failed pass may have left the cache half written.
