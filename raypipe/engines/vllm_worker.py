"""A worker extension, which vLLM mixes into each of its workers. It holds our uses of vLLM internals."""

import logging
import os
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, SKIP_TENSORS
from vllm.platforms import current_platform

from raypipe.engines.staging import load_staged

# gpt-oss writes straight into its sinks, so a reload must not swap them for placeholders.
SKIP_TENSORS.add("sinks")
SKIP_LOAD_TENSORS.add("sinks")

# vLLM tells its caller only that a worker died. It imports this module before it builds the model.
if _path := os.environ.get("RAYPIPE_VLLM_ERRORS"):
    _handler = logging.FileHandler(_path, delay=True)
    _handler.setLevel(logging.ERROR)
    logging.getLogger("vllm").addHandler(_handler)


class BucketLoader:
    """vLLM's layerwise reload, split into calls so that weights can arrive one bucket at a time.

    vLLM's own GPU-to-GPU transports need a fixed set of members, which an autoscaling pool does not have.
    A transport of our own behind its interface would make these same calls, and could not return a result.
    """

    vllm_config: VllmConfig
    model_runner: Any

    def begin_buckets(self) -> None:
        model = self.model_runner.get_model()
        self._own_parameters = {name for name, _ in model.named_parameters()}  # A tied one has one name.
        self._tied_outputs = [
            layer
            for name, layer in model.named_modules()
            if isinstance(layer, ParallelLMHead) and f"{name}.weight" not in self._own_parameters
        ]
        if current_platform.is_cpu():
            for layer in model.modules():
                # The CPU's kernel reads packed experts, and vLLM packs them only when it builds the kernel.
                if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                    layer.quant_method.moe_kernel = None
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(model)

    @torch.no_grad()
    def load_bucket(self, path: str, is_checked: bool = False) -> list[str]:
        """Load this worker's slice of each tensor in a staged file.

        With `is_checked`, load them one by one, which is slower, and return those that vLLM does not take.
        """
        model, tensors = self.model_runner.get_model(), load_staged(path)
        refused = []
        with set_current_vllm_config(self.vllm_config):
            if not is_checked:
                model.load_weights(tensors.items())
                return []
            for name, tensor in tensors.items():
                try:
                    taken = model.load_weights([(name, tensor)])  # None if the model keeps no record.
                except Exception:  # Each model has its own loader, which may raise anything.
                    logging.getLogger("vllm").exception("Cannot load %s.", name)
                    taken = ()
                if taken is not None and not taken:
                    refused.append(name)
        return refused

    @torch.no_grad()
    def end_buckets(self) -> list[str]:
        """Finish the reload, and return the names of vLLM's parameters that got no value."""
        model = self.model_runner.get_model()
        unfilled = [
            name
            for prefix, layer in model.named_modules()
            for name in _unfilled(layer, prefix)
            if name in self._own_parameters
        ]
        for layer in self._tied_outputs:
            get_layerwise_info(layer).load_numel_total = 0  # Or vLLM warns that it failed to load.
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(model, self.vllm_config.model_config)
            for layer in self._tied_outputs:  # It may keep a packed copy of the embeddings.
                layer.quant_method.process_weights_after_loading(layer)
        return unfilled

    def unused_adapter_layers(self, adapter_id: int) -> list[str]:
        """Return the layers of a loaded adapter that vLLM does not apply."""
        manager = self.model_runner.lora_manager._adapter_manager
        return sorted(manager.get_adapter(adapter_id).loras.keys() - manager.modules.keys())


def _unfilled(layer: torch.nn.Module, prefix: str) -> list[str]:
    """Return the full names of the layer's parameters that the reload in progress still waits for."""
    info = get_layerwise_info(layer)
    if not info.can_load() or is_deferred_attention_layer(layer):
        return []
    waiting = dict(layer.named_parameters(recurse=False)).keys() - dict(info.loaded_weights).keys()
    return [f"{prefix}.{name}".removeprefix(".") for name in waiting - SKIP_LOAD_TENSORS]
