"""The shapes of a model's layers, from its config alone, with no import of torch."""

from typing import Any


def kv_elements_per_token(config: Any) -> int:
    """Return the number of elements in one token's keys and values, as if every layer kept them."""
    return sum(2 * kv_heads(layer) * head_dim(layer) for layer in layer_configs(config))


def layer_configs(config: Any) -> list[Any]:
    """Return each layer's config. In some models, the layers differ in their heads."""
    return list(config.get_text_config().per_layer_config)


def kv_heads(layer: Any) -> int:
    """Return the number of key-value heads, which is 0 in a model that has no attention."""
    return getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_attention_heads", 0)


def head_dim(layer: Any) -> int:
    return getattr(layer, "head_dim", None) or layer.hidden_size // getattr(layer, "num_attention_heads", 1)
