"""The size of a model, and the memory of a process that holds it, by arithmetic on its shapes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from raypipe.config.roles import ModelConfig
from raypipe.models.checks import common_layers
from raypipe.models.shapes import head_dim, kv_heads

PROCESS_BYTES = 1e9  # Python with torch, and on a GPU its context.
LIGHT_PROCESS_BYTES = 0.15e9
_SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")


@dataclass(frozen=True)
class Memory:
    """The bytes that one worker needs."""

    host: float
    each_gpu: float = 0.0


@dataclass(frozen=True)
class ModelSize:
    config: Any
    parameters: int
    trained: int
    element_bytes: int
    largest_tensor: int = 0  # in parameters
    largest_layer: int = 0
    adapted_experts: int = 0  # the parameters of which an adapter makes a whole copy


def model_size(config: ModelConfig) -> ModelSize:
    """Count a model's parameters without loading its weights."""
    import torch  # Imported late, so that checking a recipe does not wait for it.
    from transformers.modeling_layers import GradientCheckpointingLayer

    from raypipe.models.architectures import adapted_parameters
    from raypipe.models.loading import load_meta_model, pick_dtype

    model = load_meta_model(config)
    is_on_a_gpu = config.device == "cuda" and config.precision == "auto"  # It may not be this machine's.
    dtype = torch.bfloat16 if is_on_a_gpu else pick_dtype(config.precision, torch.device("cpu"))
    whole, trained = (model.num_parameters(only_trainable=only) for only in (False, True))
    tensor = max(parameter.numel() for parameter in model.parameters())
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    layer = max((sum(parameter.numel() for parameter in each.parameters()) for each in layers), default=0)
    experts = sum(wrapper.get_param().numel() for wrapper in adapted_parameters(model))
    return ModelSize(model.config, whole, trained, dtype.itemsize, tensor, layer, experts)


def quick_size(config: ModelConfig) -> ModelSize:
    """Return a model's size. That of a common model comes from config.json, without its biases and norms."""
    layer, *_ = common_layers(config.name) or [None]
    if not all(hasattr(layer, key) for key in _SHAPE):
        return model_size(config)
    hidden, depth = layer.hidden_size, layer.num_hidden_layers
    # The other side of each of a layer's linear maps: q and o, k and v, and the MLP's three.
    sides = 2 * (layer.num_attention_heads + kv_heads(layer)) * head_dim(layer) + 3 * layer.intermediate_size
    embeddings = layer.vocab_size * hidden
    whole = depth * sides * hidden + embeddings * (1 if getattr(layer, "tie_word_embeddings", False) else 2)
    adapter = depth * config.lora.rank * (sides + 7 * hidden) if config.lora else 0
    is_half = config.precision == "bf16" or (
        config.precision == "auto" and (config.device == "cuda" or _cpu_has_bf16())
    )
    text = SimpleNamespace(per_layer_config=[layer] * depth)
    shape = SimpleNamespace(get_text_config=lambda: text)
    in_layer = sides * hidden + adapter // depth
    return ModelSize(shape, whole + adapter, adapter or whole, 2 if is_half else 4, embeddings, in_layer)


def _cpu_has_bf16() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return "avx512_bf16" in next((line for line in lines if line.startswith("flags")), "")
    return False


def on_device(device: str, held: float, on_host: float = 0) -> Memory:
    """Return the memory of a process that holds `held` bytes on its device, and `on_host` more."""
    if device == "cuda":
        return Memory(PROCESS_BYTES + on_host, PROCESS_BYTES + held)
    return Memory(PROCESS_BYTES + on_host + held)
