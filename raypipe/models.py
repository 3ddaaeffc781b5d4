"""Loading causal language models, and what their architectures allow."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from raypipe.config.recipe import ModelConfig
from raypipe.errors import InputError
from raypipe.hub import fetch_model

# The engine and the learner apply the output layer themselves, and would miss these.
_LOGIT_SETTINGS = ("final_logit_softcapping", "attn_logit_softcapping", "logit_scale", "logits_scaling")


def pick_device(choice: str) -> torch.device:
    use_gpu = choice == "cuda" or (choice == "auto" and torch.cuda.is_available())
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
    device = pick_device(config.device)
    dtype = pick_dtype(config.precision, device)
    model: Any = AutoModelForCausalLM.from_pretrained(fetch_model(config.name), dtype=dtype)
    return model.to(device).eval()


def has_only_attention(model_class: type[PreTrainedModel], config: Any) -> bool:
    """False if some layer mixes tokens in a way that no attention mask controls."""
    layers = set(getattr(config, "layer_types", None) or ())
    return not model_class._is_stateful and layers <= {"full_attention", "sliding_attention"}


def check_model(name: str, context_tokens: int) -> None:
    """Refuse, without loading its weights, a model that would be run wrongly or not at all."""
    try:
        config = AutoConfig.from_pretrained(fetch_model(name))
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    except (KeyError, ValueError, OSError) as error:
        raise InputError(f"{name} is not a causal language model that transformers knows: {error}") from None
    is_plain = model_class._supports_attention_backend and model_class._supports_sdpa
    if not (is_plain and has_only_attention(model_class, config)):
        raise InputError(f"The torch engine cannot run {name}: it needs plain attention in every layer.")
    for setting in _LOGIT_SETTINGS:
        if getattr(config, setting, None) not in (None, 1):
            raise InputError(f"{name} sets {setting}, which is not supported. Try a Llama or Qwen model.")
    if context_tokens > (positions := getattr(config, "max_position_embeddings", context_tokens)):
        raise InputError(f"{name} has {positions} positions. Set env.max_context_tokens to that or less.")
