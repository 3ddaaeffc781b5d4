"""Starts the engine that a recipe names."""

from raypipe.config.roles import GeneratorConfig, ModelConfig
from raypipe.cores import CoreShare, in_a_passing_thread
from raypipe.engines.base import NO_WEIGHTS, Engine
from raypipe.engines.torch_engine import TorchEngine
from raypipe.engines.vllm_engine import VllmEngine
from raypipe.models import load_model, pick_device
from raypipe.text import Codec


def start_engine(
    model: ModelConfig,
    codec: Codec,
    config: GeneratorConfig,
    context: int,
    is_fixed: bool = False,
    is_exact: bool = False,
    cores: CoreShare | None = None,
) -> Engine:
    """`auto` has been settled by then, in `raypipe.runs.layout`.

    A fixed engine serves the model as it is on disk, as version 0. Any other waits for an update.
    """
    if config.engine == "vllm":
        return VllmEngine(model, codec, config, context, is_fixed)

    def start() -> TorchEngine:
        loaded = load_model(model).to(pick_device(model.device))
        if cores:
            cores.follow(loaded)
        return TorchEngine(loaded, codec, config, 0 if is_fixed else NO_WEIGHTS, is_exact)

    return in_a_passing_thread(start)
