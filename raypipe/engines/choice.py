"""Starts the engine that a recipe names."""

from pathlib import Path

from raypipe.config.roles import GeneratorConfig, ModelConfig
from raypipe.engines.endpoint_engine import EndpointEngine
from raypipe.engines.torch_engine import TorchEngine
from raypipe.engines.vllm_engine import VllmEngine
from raypipe.models.loading import load_model, pick_device
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.engine import NO_WEIGHTS, Engine
from raypipe.util.cores import CoreShare, run_in_temporary_thread


def start_engine(
    model: ModelConfig,
    tokenizer: Tokenizer,
    config: GeneratorConfig,
    context: int,
    is_fixed: bool = False,
    is_exact: bool = False,
    cores: CoreShare | None = None,
    staging_index: Path | None = None,
) -> Engine:
    """Start the engine that `config.engine` names. `raypipe.launch.layout` has already resolved `auto`.

    With `is_fixed`, the engine serves the weights on disk, as version 0. Otherwise it waits for an update.
    """
    if model.endpoint:
        return EndpointEngine(model.endpoint, tokenizer)
    if config.engine == "vllm":
        return VllmEngine(model, tokenizer, config, context, is_fixed, staging_index)

    def start() -> TorchEngine:
        loaded = load_model(model, context).to(pick_device(model.device))
        if cores:
            cores.follow(loaded)
        return TorchEngine(loaded, tokenizer, config, 0 if is_fixed else NO_WEIGHTS, is_exact)

    return run_in_temporary_thread(start)
