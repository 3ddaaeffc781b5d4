"""Rough estimates of each role's memory. They are computed from the model's shapes, not measured."""

from typing import Any

from raypipe.config.recipe import Recipe
from raypipe.models.memory import LIGHT_PROCESS_BYTES, PROCESS_BYTES, Memory, ModelSize, on_device
from raypipe.models.shapes import kv_elements_per_token, layer_configs
from raypipe.tasks.families import make_task

_PUBLISHED_VERSIONS = 4  # The newest, one on its way in, and two that await evaluation.
_GROUP_BYTES_PER_CONTEXT_TOKEN = 4096  # enough for 200 paths that each fill the context
_COPIES_WHILE_LOADING = 3  # transformers reads a layer's experts, stacks them, and joins the stacks.


def version_bytes(model: ModelSize) -> int:
    """Return the size of one published version of the weights."""
    return model.trained * model.element_bytes


def stored_bytes(model: ModelSize, has_learner: bool) -> int:
    """Return the most bytes of weights in the object store of the driver's node.

    The learner's ranks put their shares in their own node's store, so there a version is briefly held twice.
    """
    return (_PUBLISHED_VERSIONS + has_learner) * version_bytes(model)


def generator_memory(recipe: Recipe, model: ModelSize) -> Memory:
    """Estimate a generator. On a GPU this is a minimum, since an engine fills `generator.gpu_memory`."""
    cache = recipe.generator.cache_tokens * kv_elements_per_token(model.config)
    copied = model.adapted_experts if recipe.generator.engine == "torch" else 0
    held = (model.parameters + copied + cache) * model.element_bytes / recipe.generator.tensor_parallel
    base = model.parameters * model.element_bytes if _merges_for_vllm(recipe, model) else 0
    # vLLM's updates are staged in host memory. Generators that update together on one node share that copy.
    staged = (base or version_bytes(model)) if recipe.generator.engine == "vllm" else 0
    return on_device(recipe.model.device, held, on_host=base + staged)


def learner_memory(recipe: Recipe, model: ModelSize) -> Memory:
    """Estimate one learner rank: its weights, gradients, optimizer state, activations and snapshots."""
    config, ranks, layers = recipe.learner, recipe.learner.workers, layer_configs(model.config)
    copies = 2 if recipe.loss.kl and not recipe.model.lora else 1
    weights = copies * model.parameters * model.element_bytes / (ranks if config.zero == 3 else 1)
    # Gradients accumulate in fp32. ZeRO stage 1 does not shard them, and also holds the current pass's own.
    gradients = model.trained * (4 + model.element_bytes if config.zero == 1 else 4 / ranks)
    optimizer = model.trained * 12 / ranks
    is_lone = ranks == 1 and recipe.model.device == "cpu"
    if is_lone and (model.element_bytes, config.zero, config.offload) == (4, 1, "none"):  # See `needs_zero`.
        gradients, optimizer = model.trained * 4, model.trained * 8
    per_layer = [_activations_per_token(layer) for layer in layers]
    kept = [layer.hidden_size for layer in layers] if config.recompute or model.adapted_experts else per_layer
    per_token = sum(kept) + max(per_layer)
    tokens = max(config.micro_batch_tokens, recipe.env.max_context_tokens)
    activations = tokens * per_token * model.element_bytes
    # Stage 3 gathers a whole layer, or the embeddings, at a time. Without LoRA, their gradient is whole too.
    gathered = max(model.largest_layer, model.largest_tensor) * model.element_bytes if config.zero == 3 else 0
    held = weights + gradients + optimizer + activations + gathered * (1 if recipe.model.lora else 2)
    if model.adapted_experts:  # One layer at a time has an adapted copy, and that copy's gradient.
        held += 2 * model.largest_layer * model.element_bytes
    offloaded = {"none": 0, "optimizer": optimizer, "all": optimizer + weights}[config.offload]
    starting = _host_bytes_to_start(recipe, model) if recipe.model.device == "cuda" else 0
    # Training goes on while the rank's share of the weights is published, and that of a checkpoint written.
    snapshots = version_bytes(model) / ranks + model.trained * 12 / ranks
    if is_lone and recipe.run.checkpoint_every >= recipe.run.steps:  # The last checkpoint needs no copy.
        snapshots = version_bytes(model)
    return on_device(recipe.model.device, held - offloaded, on_host=offloaded + max(starting, snapshots))


def driver_memory(recipe: Recipe, model: ModelSize) -> Memory:
    """Estimate the driver's node: the driver, the light actors, the tools and the object store."""
    flow, evaluation = recipe.flow, recipe.eval
    pins_midway = any(evaluation.period(split) < recipe.run.steps for split in evaluation.splits)
    stored = stored_bytes(model, has_learner=False) if pins_midway else 2 * version_bytes(model)
    waiting_tokens = (flow.max_staleness + 1) * flow.groups_per_step * recipe.env.max_context_tokens
    stored += min(flow.max_queue_bytes, waiting_tokens * _GROUP_BYTES_PER_CONTEXT_TOKEN)
    services = make_task(recipe).services().values()
    in_tools = recipe.tools.workers * sum(each.memory().host for each in services if not each.resources())
    return Memory(PROCESS_BYTES + light_bytes(recipe) + stored + in_tools)


def light_bytes(recipe: Recipe) -> float:
    """Return the memory of Ray's own processes, and of the actors that hold no model."""
    return (8 + recipe.tools.workers + recipe.judges.workers) * LIGHT_PROCESS_BYTES


def _merges_for_vllm(recipe: Recipe, model: ModelSize) -> bool:
    """Return whether a generator keeps the base model on the host, to merge each adapter into it."""
    if not (recipe.model.lora and recipe.generator.engine == "vllm"):
        return False
    from raypipe.engines.vllm_weights import vllm_applies_adapter  # These import torch, which is slow.
    from raypipe.models.loading import load_meta_model

    precision = "bf16" if model.element_bytes == 2 else "fp32"
    here = recipe.model.model_copy(update={"device": "cpu", "precision": precision})  # It may have no GPU.
    return not vllm_applies_adapter(here, load_meta_model(here))


def _host_bytes_to_start(recipe: Recipe, model: ModelSize) -> float:
    """Return the most that passes through the host at once, on its way to a learner rank's GPU."""
    # At stage 3, DeepSpeed joins a rank's shards of the trained weights on the host.
    joined = model.trained / recipe.learner.workers if recipe.learner.zero == 3 else 0
    return max(_COPIES_WHILE_LOADING * model.largest_tensor, joined) * model.element_bytes


def _activations_per_token(layer: Any) -> int:
    """Return the elements that a layer keeps for the backward pass. A token visits only some experts."""

    def size(*names: str) -> int:
        value = next(filter(None, (getattr(layer, name, None) for name in names)), 0)
        return max(value) if isinstance(value, list) else value  # Some models list one for each layer.

    mlp = size("intermediate_size") or 4 * layer.hidden_size
    if not (visited := size("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")):
        return 12 * layer.hidden_size + 4 * mlp
    expert = size("moe_intermediate_size") or mlp
    shared = size("shared_expert_intermediate_size", "shared_intermediate_size")
    shared = shared or expert * size("n_shared_experts")
    # Each visit has its own copy of the token's input and output.
    return (12 + 2 * visited) * layer.hidden_size + 4 * (visited * expert + shared)
