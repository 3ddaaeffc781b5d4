"""Refuses a model that cannot run, without loading its weights."""

import json
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from raypipe.models.hub import fetch_config
from raypipe.models.shapes import layer_configs
from raypipe.util.errors import InputError

_COMMON = ("llama", "mistral", "qwen2", "qwen3")
_SIZES = ("num_attention_heads", "num_key_value_heads", "max_position_embeddings")


def check_model(name: str, context_tokens: int, tensor_parallel: int = 1) -> None:
    """Raise InputError unless this is a causal language model that fits the context and the parallelism."""
    layers = common_layers(name) or _layers(name)
    for layer in layers:
        heads = getattr(layer, "num_attention_heads", None) or 0
        kv_heads = getattr(layer, "num_key_value_heads", None) or heads
        if heads % tensor_parallel or (kv_heads % tensor_parallel and tensor_parallel % kv_heads):
            raise InputError(
                f"generator.tensor_parallel = {tensor_parallel} does not divide the heads of {name}: "
                f"{heads} for queries and {kv_heads} for keys."
            )
        if 0 < (positions := getattr(layer, "max_position_embeddings", None) or 0) < context_tokens:
            raise InputError(f"{name} has {positions} positions. Set env.max_context_tokens to that or less.")


def common_layers(name: str) -> list[Any] | None:
    """Return the config of a common, plain model's layers, or None. Avoids transformers' slow import."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        values = json.loads((fetch_config(name) / "config.json").read_bytes())
        is_plain = all(values[key] > 0 for key in _SIZES) and values.get("is_causal", True)
        if values["model_type"] in _COMMON and is_plain and not values.get("quantization_config"):
            return [SimpleNamespace(**values)]
    return None


def _layers(name: str) -> list[Any]:
    from raypipe.models.configs import stored_config

    config = stored_config(name)
    try:
        return layer_configs(config)
    except AttributeError:  # Such as a model that is made of several stacks, and gives no number of layers.
        return [config.get_text_config()]
