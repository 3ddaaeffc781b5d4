"""Loading causal language models, and refusing those that would be run wrongly."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.architectures import has_only_attention
from raypipe.config.recipe import ModelConfig
from raypipe.errors import InputError
from raypipe.hub import fetch_config, fetch_model

# The engine and the learner apply the output layer themselves, and would miss these.
_LOGIT_SETTINGS = ("final_logit_softcapping", "attn_logit_softcapping", "logit_scale", "logits_scaling")


def pick_device(choice: str) -> torch.device:
    use_gpu = choice == "cuda" or (choice == "auto" and torch.cuda.is_available())
    if use_gpu:  # cuDNN plans afresh for each shape, and hardly any two of our passes share one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda" if use_gpu else "cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        # Emulated bf16 is slower than fp32, so ask for the instructions themselves.
        native = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if device.type == "cuda"
            else torch.cpu._is_avx512_bf16_supported()
        )
        return torch.bfloat16 if native else torch.float32
    return torch.bfloat16 if precision == "bf16" else torch.float32


def load_model(config: ModelConfig) -> PreTrainedModel:
    """Left on the CPU, so that a sharded learner never has all of it on one GPU.

    The parameters that require a gradient are the ones that are trained and published.
    """
    dtype = pick_dtype(config.precision, pick_device(config.device))
    model = AutoModelForCausalLM.from_pretrained(fetch_model(config.name), dtype=dtype)
    return _adapted(model, config)


def load_outline(config: ModelConfig) -> PreTrainedModel:
    """The names and shapes of `load_model`'s parameters, with no memory behind them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(fetch_config(config.name)))
        return _adapted(model, config)


def _adapted(model: Any, config: ModelConfig) -> PreTrainedModel:
    if config.lora:
        from raypipe.lora import add_adapter  # peft takes a while to import.

        add_adapter(model, config.lora)
    return model.eval()


def check_model(name: str, context_tokens: int, tensor_parallel: int = 1) -> None:
    """Refuse, without loading its weights, a model that would be run wrongly or not at all."""
    try:
        config = AutoConfig.from_pretrained(fetch_config(name))
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except (KeyError, ValueError, OSError) as error:
        raise InputError(f"{name} is not a causal language model that transformers knows: {error}") from None
    is_plain = model_class._supports_attention_backend and model_class._supports_sdpa
    if not (is_plain and has_only_attention(model_class, config)):
        raise InputError(f"{name} is not supported: it needs plain attention in every layer.")
    for setting in _LOGIT_SETTINGS:
        if getattr(config, setting, None) not in (None, 1):
            raise InputError(f"{name} sets {setting}, which is not supported. Try a Llama or Qwen model.")
    heads = config.num_attention_heads
    shared = getattr(config, "num_key_value_heads", None) or heads
    if heads % tensor_parallel or (shared % tensor_parallel and tensor_parallel % shared):
        raise InputError(
            f"generator.tensor_parallel = {tensor_parallel} does not divide the heads of {name}: "
            f"{heads} for queries and {shared} for keys."
        )
    if context_tokens > (positions := getattr(config, "max_position_embeddings", context_tokens)):
        raise InputError(f"{name} has {positions} positions. Set env.max_context_tokens to that or less.")
