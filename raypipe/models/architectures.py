"""Properties of a model's architecture. Those of a multimodal model are its text decoder's."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def is_multimodal(config: PretrainedConfig) -> bool:
    return config.get_text_config() is not config


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """Return the module that turns token ids into the hidden states that the output layer reads."""
    decoder = model.get_decoder() if is_multimodal(model.config) else model.base_model
    return getattr(decoder, "model", decoder)  # Llama 4's still has the output layer.


def set_attention(model: PreTrainedModel, implementation: str) -> None:
    """Choose the text decoder's attention. transformers would warn of a multimodal model's other parts."""
    (model.get_decoder() if is_multimodal(model.config) else model).set_attn_implementation(implementation)


def plain_attention(model: PreTrainedModel) -> str:
    """Return the attention implementation that is nearest to the model's definition, in its precision."""
    # Eager attention rounds its scores to bf16 (see `has_biases`), but transformers' SDPA ignores a soft cap.
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model.dtype == torch.bfloat16 and model._supports_sdpa and not is_capped else "eager"


def drop_other_modalities(model: PreTrainedModel) -> None:
    """Remove, in place, the parts of a multimodal model that text never reaches, such as a vision tower."""
    text = (decoder_of(model), model.get_output_embeddings())

    def prune(module: nn.Module) -> None:
        for name, child in list(module.named_children()):
            if not any(each in text for each in child.modules()):
                setattr(module, name, None)
            elif child not in text:
                prune(child)

    if is_multimodal(model.config):
        prune(model)


def has_only_attention(model_class: type[PreTrainedModel], config: PretrainedConfig) -> bool:
    """Return whether tokens are mixed only by attention, so that a mask controls all the mixing."""
    layers = set(getattr(config.get_text_config(), "layer_types", None) or ())
    return not model_class._is_stateful and layers <= _ATTENTION_LAYERS


def attention_windows(config: PretrainedConfig) -> list[int | None]:
    """Return, for each layer, how many tokens a query attends to, itself included, or None for all."""
    text = config.get_text_config()
    # A checkpoint's config may hold a window that its architecture knows nothing of.
    window = (text.sliding_window or None) if hasattr(type(text), "sliding_window") else None
    layers = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return [window if layer == "sliding_attention" else None for layer in layers]


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: multiply it by `scale`, then soft-cap it at `cap`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PretrainedConfig) -> "LogitTransform":
        """Read the usual settings. A model may have others, so check the result by running the model."""
        text = config.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        return cls(scale, getattr(text, "final_logit_softcapping", None))

    def apply_(self, logits: Annotated[Tensor, "... vocab"]) -> Annotated[Tensor, "... vocab"]:
        """Transform the logits in place, and return them."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def attention_weights(
    scores: Annotated[Tensor, "batch heads q_len kv_len"],
    mask: Annotated[Tensor, "batch 1 q_len kv_len"],
    scale: float,
    cap: float | None = None,
    sinks: Annotated[Tensor, "heads"] | None = None,
) -> Annotated[Tensor, "batch heads q_len kv_len"]:
    """Return the softmax of the query-key products, scaled, soft-capped and with an additive mask.

    A sink is a head's extra score, which takes a share of the softmax and has no value.
    """
    if cap:
        scores, scale = (scores * (scale / cap)).tanh(), cap
    scores = torch.add(mask, scores, alpha=scale)
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat((scores, column), -1).softmax(-1)[..., :-1]


def persistent_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint that are not parameters, such as a router's bias."""
    saved = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def adapted_parameters(module: nn.Module) -> list[Any]:
    """Return peft's wrappers of routers and fused experts, which compute with a whole adapted weight."""
    return [each for each in module.modules() if hasattr(each, "parameter_name")]


def has_biases(model: PreTrainedModel) -> bool:
    """Return whether any layer has a bias.

    A bias on the keys, as in Qwen2, makes attention scores too large for bf16 to hold accurately.
    """
    return any(name.endswith(".bias") for name, _ in model.named_parameters())
