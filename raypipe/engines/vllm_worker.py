"""Runs inside each of vLLM's workers, which mix this class into their own."""

from typing import Any

import safetensors.torch
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


class BucketLoader:
    """vLLM's own reload, cut into calls, so that weights arrive a bucket at a time.

    Its transports between GPUs have a fixed set of members, which a pool that scales does not.
    """

    vllm_config: Any
    model_runner: Any

    def begin_buckets(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(self.model_runner.get_model())

    @torch.no_grad()
    def load_bucket(self, path: str) -> None:
        """Each worker takes its own slice of each tensor."""
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(safetensors.torch.load_file(path).items())

    @torch.no_grad()
    def end_buckets(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            finalize_layerwise_reload(self.model_runner.get_model(), self.vllm_config.model_config)
