"""The endpoint's model in production: it samples as it is asked to, and streams tokens as they come."""

import asyncio
import secrets
from dataclasses import replace

from tokenizers.decoders import DecodeStream

from raypipe.protocols.engine import Engine
from raypipe.tasks.endpoint.calls import ChatRequest, Delta, Events, Refusal
from raypipe.tasks.endpoint.renderer import Prompt, Renderer
from raypipe.util.errors import InputError


class ServedModel:
    """A `Model` over an engine. It records nothing."""

    def __init__(self, engine: Engine, renderer: Renderer) -> None:
        self._engine, self._renderer = engine, renderer

    async def __call__(self, asked: ChatRequest, is_streamed: bool) -> Events:
        try:
            prompt = self._renderer.prompt(asked)
        except InputError as error:
            raise Refusal(str(error), param="tools") from None
        # A tiny temperature could overflow the logits, and picks the same token as 0 does.
        temperature = asked.temperature if asked.temperature > 1e-4 else 0.0
        request = prompt.request(temperature, secrets.randbits(63) if asked.seed is None else asked.seed)
        tokens, loop = asyncio.Queue[int | None](), asyncio.get_running_loop()
        if is_streamed and not prompt.forced:  # An engine may sample in a thread.
            request = replace(request, on_token=lambda id_: loop.call_soon_threadsafe(tokens.put_nowait, id_))
        sampling = asyncio.ensure_future(self._engine.generate(request))
        sampling.add_done_callback(lambda _: tokens.put_nowait(None))
        try:
            text = None
            while (token := await tokens.get()) is not None:
                text = text or _TextStream(prompt)
                for delta in text.add(token):
                    yield delta
            if failure := sampling.exception():
                raise Refusal(f"The engine failed. {type(failure).__name__}: {failure}", status=503)
            yield prompt.reply(sampling.result(), secrets.randbelow(10**12))
        finally:
            sampling.cancel()


class _TextStream:
    """Turns tokens into deltas. It holds back what may yet be markup, a stop string or final white space."""

    def __init__(self, prompt: Prompt) -> None:
        conversation = prompt.conversation
        self._stop, self._tokenizer = prompt.asked.stop, conversation.tokenizer.pretrained.backend_tokenizer
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._parser = conversation.parser.streaming(conversation.tokenizer.decode(prompt.ids))
        self._held: dict[str, str] = {}

    def add(self, token: int) -> list[Delta]:
        deltas = []
        for field, text in self._parser(self._decoder.step(self._tokenizer, token) or ""):
            if not (text := self._held[field] + text if field in self._held else text.lstrip()):
                continue
            starts = (at for at in range(len(text)) for stop in self._stop if stop.startswith(text[at:]))
            safe = text[: next(starts, len(text))].rstrip()
            self._held[field] = text[len(safe) :]
            deltas += [Delta(field, safe)] if safe else []
        return deltas
