"""A judge on one of our own engines. It reads the probabilities of the two labels, and writes no text."""

import math

from transformers import AutoConfig

from raypipe.config.roles import GeneratorConfig, LlmJudgeConfig, ModelConfig
from raypipe.engines.base import Request
from raypipe.engines.choice import start_engine
from raypipe.errors import InputError, Unscored
from raypipe.hub import fetch_config
from raypipe.judging.base import Case
from raypipe.judging.prompt import LABELS, messages
from raypipe.text import Codec

CACHE_TOKENS = 16_384
_CONTEXT_TOKENS = 4096


class LocalJudge:
    def __init__(self, config: LlmJudgeConfig) -> None:
        self._codec = Codec(config.model)
        self._labels = label_ids(self._codec)
        shape = AutoConfig.from_pretrained(fetch_config(config.model))
        self._context = min(_CONTEXT_TOKENS, getattr(shape, "max_position_embeddings", _CONTEXT_TOKENS))
        model = ModelConfig(name=config.model, device=config.device)
        settings = GeneratorConfig(engine=config.engine, gpu_memory=None, cache_tokens=CACHE_TOKENS)
        self._engine = start_engine(model, self._codec, settings, self._context, is_fixed=True)

    async def probability(self, case: Case) -> float:
        prompt = self._codec.encode_chat(messages(case), enable_thinking=False)
        if len(prompt) >= self._context:
            raise Unscored(f"the case is longer than the judge's context of {self._context} tokens")
        likelier = await self._engine.generate(Request(prompt, 1, 0, seed=0, only=self._labels))
        share = math.exp(likelier.logprobs[0])
        return share if likelier.ids[0] == self._labels[0] else 1 - share

    async def close(self) -> None:
        self._engine.close()


def label_ids(codec: Codec) -> tuple[int, ...]:
    """The first token of each label."""
    ids = tuple(codec.encode(label)[0] for label in LABELS)
    if len(set(ids)) < len(LABELS):
        raise InputError(f"The judge's tokenizer starts {' and '.join(LABELS)} alike. Choose another model.")
    return ids
