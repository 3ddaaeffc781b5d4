"""Starts the engine that a recipe names."""

from raypipe.config.recipe import GeneratorConfig, ModelConfig
from raypipe.engines.base import NO_WEIGHTS, Engine
from raypipe.engines.torch_engine import TorchEngine
from raypipe.engines.vllm_engine import VllmEngine
from raypipe.models import load_model, pick_device
from raypipe.text import Codec


def start_engine(model: ModelConfig, codec: Codec, config: GeneratorConfig, context: int) -> Engine:
    """`auto` has been settled by then, in `raypipe.runs.layout`."""
    if config.engine == "vllm":
        return VllmEngine(model, codec, config, context)
    return TorchEngine(load_model(model).to(pick_device(model.device)), codec, config, NO_WEIGHTS)
