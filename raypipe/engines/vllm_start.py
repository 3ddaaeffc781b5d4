"""Starts vLLM with a recipe's settings."""

import os
import re
import tempfile
import textwrap
from functools import cache
from multiprocessing import resource_tracker
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError
from transformers import PretrainedConfig

from raypipe.config.roles import GeneratorConfig, ModelConfig
from raypipe.models.architectures import has_only_attention, is_multimodal
from raypipe.models.configs import model_class
from raypipe.models.hub import fetch_model
from raypipe.models.loading import pick_device, pick_dtype
from raypipe.models.shapes import kv_elements_per_token
from raypipe.util.errors import InputError, first_line
from raypipe.util.reaper import Reaper

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # An engine's workers are all on one node.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The cores are shared with other roles.
}
_LORA_RANKS = (8, 16, 32, 64, 128, 256)
_ERRORS = "errors.log"
_LOGGED_EXCEPTION = re.compile(r"^[\w.]+(?:Error|Exception)(?:: .*)?$", re.MULTILINE)
_TRANSIENT = re.compile("memory|nccl|timeout|timed out|connection|address", re.IGNORECASE)


def start_vllm(
    model: ModelConfig,
    config: GeneratorConfig,
    shape: PretrainedConfig,
    context: int,
    is_fixed: bool,
    scratch: Path | None = None,
) -> "AsyncLLM":
    """Start vLLM, or raise with the reason why it cannot run the model.

    `shape` is the model's transformers config as raypipe runs it, and `context` is the max sequence length.
    vLLM reads the model's weights only if they are fixed or have an adapter. `scratch` must outlive it.
    """
    scratch = scratch or Path(tempfile.mkdtemp(prefix="raypipe-vllm-"))
    os.environ["RAYPIPE_VLLM_ERRORS"] = str(scratch / _ERRORS)
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    device = pick_device(model.device)
    dtype = pick_dtype(model.precision, device)
    is_recurrent = not has_only_attention(model_class(shape), shape)
    settings: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": context,
        "max_num_batched_tokens": config.batch_tokens,
        # vLLM refuses to start unless its cache has room for the recurrent state of this many sequences.
        "max_num_seqs": min(config.batch_tokens, 256 if is_recurrent else 1024),
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",  # Ignore the model's own top-p and penalties.
        "skip_tokenizer_init": True,
        "disable_log_stats": True,
        "tensor_parallel_size": config.tensor_parallel,
        # Use child processes on this process's GPUs. Ray actors would ask for more GPUs.
        "distributed_executor_backend": "mp" if config.tensor_parallel > 1 else "uni",
        "language_model_only": is_multimodal(shape),
        "worker_extension_cls": "raypipe.engines.vllm_worker.BucketLoader",
    }
    if device.type == "cuda" and config.gpu_memory:
        settings["gpu_memory_utilization"] = config.gpu_memory
    else:
        cache_bytes = config.cache_tokens * kv_elements_per_token(shape) * dtype.itemsize
        # With an explicit cache size, the utilization is only the share that must be free at start-up.
        settings |= {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.1}
    if device.type == "cpu":
        os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // config.tensor_parallel))
        os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")  # Avoids an extra worker process.
        settings["enforce_eager"] = True
        # On a CPU, vLLM crashes if it chunks the prefill of a request that has a seed.
        settings["enable_chunked_prefill"] = False
        settings["enable_prefix_caching"] = not is_recurrent  # Caching a recurrent state needs the chunks.
        settings["max_num_batched_tokens"] = max(config.batch_tokens, context)
        if shape.get_text_config().model_type.startswith("lfm2"):
            # The CPU's rotary kernel is wrong for queries that are split into heads, as LFM2 passes them.
            settings["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    if is_fixed:
        settings["model"] = str(fetch_model(model.name))
    elif model.lora:
        rank = next(rank for rank in _LORA_RANKS if rank >= model.lora.rank)
        settings |= {"model": str(fetch_model(model.name)), "enable_lora": True, "max_lora_rank": rank}
    else:
        shape.save_pretrained(scratch / "model")
        # Every weight comes in an update. Starting from random ones exposes a failed load.
        settings |= {"model": str(scratch / "model"), "load_format": "dummy"}
    try:
        with _reaper().marking():
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**settings))
    except Exception as error:  # Each model checks its own settings, and may raise anything.
        raise cannot_run(model.name, error, scratch) from error


@cache
def _reaper() -> Reaper:
    """Return the reaper that kills vLLM's processes once this one has ended.

    vLLM's engine core does not notice that its parent was killed, and would keep the GPU's memory.
    """
    resource_tracker.ensure_running()  # Started now it has no mark, so it lives to free their shared memory.
    return Reaper()


def cannot_run(name: str, error: Exception, scratch: Path) -> Exception:
    """Return the error for a model on which vLLM failed, with the last exception that its workers logged.

    It is an InputError, which ends the run, unless a restart may help.
    """
    log = scratch / _ERRORS
    logged = _LOGGED_EXCEPTION.findall(log.read_text()) if log.exists() else []
    own = error.errors()[0]["msg"] if isinstance(error, ValidationError) else first_line(error)
    cause = textwrap.shorten(logged[-1] if logged else own, 400)
    was_killed = not logged and not isinstance(error, ValueError | AssertionError | NotImplementedError)
    if was_killed or _TRANSIENT.search(cause):
        return RuntimeError(f"vLLM failed to start {name} ({cause}).")
    return InputError(f"vLLM cannot run {name} ({cause}). Correct that, or set generator.engine=torch.")
