"""The keys of the model, and of the roles that run it."""

import json
import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    field_validator,
    model_validator,
)

from raypipe.config.plugin import plain_options
from raypipe.config.section import Device, Section, Url, refuse_key

JUDGE_KEY = "RAYPIPE_JUDGE_KEY"
ENDPOINT_KEY = "RAYPIPE_ENDPOINT_KEY"
_RENDERING_ARGUMENTS = re.compile(
    "messages|conversation|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|return_.*"
)
_KEY_HEADER = re.compile(r'(?i)"([\w-]*(?:authorization|api-key))":')  # as a name in JSON
Engine = Literal["auto", "torch", "vllm"]
DividedKey = Literal["generator.workers", "generator.max_workers", "learner.workers", "retriever.gpus"]


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=256)  # the adapter's rank
    alpha: PositiveInt = 32  # the adapter's output is scaled by `alpha / rank`


class EndpointConfig(Section):
    url: Url  # an OpenAI-compatible endpoint, such as `https://HOST/v1`
    model: str = Field(min_length=1)  # the endpoint's name for the model
    key_variable: str | None = None  # the variable that holds the key; if null, `RAYPIPE_ENDPOINT_KEY`
    options: dict[str, Any] = {}  # more fields of each request, such as `reasoning_effort`; null removes one
    timeout_s: PositiveFloat = 180  # for one request

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, value: Any) -> Any:
        return refuse_key(value, ENDPOINT_KEY)

    @field_validator("options")
    @classmethod
    def _leave_the_chat_alone(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := options.keys() & {"model", "messages", "tools", "tool_choice", "stop", "stream", "n"}:
            raise ValueError(f"{min(taken)} is decided by raypipe, and cannot be an option")
        if header := _KEY_HEADER.search(json.dumps(options, default=str)):
            raise ValueError(f"{header[1]} would be stored and logged. Put the key in {ENDPOINT_KEY} instead")
        return plain_options(options)


class ModelConfig(Section):
    name: str = Field(min_length=1)  # a folder or a hub name, with safetensors weights
    device: Device = "auto"  # `auto` is `cuda` if Ray has a GPU at the start
    # `auto` is bf16 where the processor has instructions for it
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    lora: LoraConfig | None = None  # if set, only an adapter is trained, on every linear layer but the output
    chat_template: str | None = None  # a Jinja file that replaces the model's template; see docs/templates.md
    chat_template_kwargs: dict[str, Any] = {}  # the template's arguments, such as `date_string`
    # for `raypipe eval`: a model that answers in its place; see docs/evaluation.md#a-model-behind-an-endpoint
    endpoint: EndpointConfig | None = None
    _template: str | None = PrivateAttr(None)  # the file's text, which travels to the workers

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_for_the_template(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if taken := [name for name in arguments if _RENDERING_ARGUMENTS.fullmatch(name)]:
            raise ValueError(f"{taken[0]} is an argument of apply_chat_template, and not of a template")
        return plain_options(arguments)


class LlmJudgeConfig(Section):
    """See docs/evaluation.md#the-judge for which models will do."""

    model: str = Field(min_length=1)  # the endpoint's name for it, or a folder or a hub name
    url: Url | None = None  # an OpenAI-compatible endpoint; if null, the model is run locally
    key_variable: str | None = None  # the variable that holds the key; if null, `RAYPIPE_JUDGE_KEY`
    temperature: NonNegativeFloat | None = 0.0  # for an endpoint; null is not sent
    timeout_s: PositiveFloat = 60  # for one request to an endpoint
    attempts: PositiveInt = 4  # requests to an endpoint before a case is unscored
    engine: Engine = "auto"  # for a local judge; `auto` is vLLM on a GPU, if it is installed
    # for a local judge, which takes a GPU of its own or shares; `auto` follows `model.device`
    device: Device = "auto"
    concurrency: PositiveInt = 32  # cases at once, in the whole job
    give_up_s: PositiveFloat = 600  # the job ends when no verdict has come for this long
    # whether verdicts are kept in `$RAYPIPE_HOME/verdicts.db`; with `redis://...`, they are kept there
    cache: bool | str = True

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, value: Any) -> Any:
        return refuse_key(value, JUDGE_KEY)

    @field_validator("cache", mode="before")
    @classmethod
    def _is_a_switch_or_redis(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("redis://", "rediss://", "unix://")):
            return value
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValueError:
            raise ValueError("it must be true, false or redis://HOST:PORT") from None


class GeneratorConfig(Section):
    """See docs/cluster.md#autoscaling for how the pool is sized."""

    workers: PositiveInt = 1  # the fewest generators in the pool
    max_workers: PositiveInt | None = None  # the most; if null, the same as `workers`
    engine: Engine = "auto"  # `auto` is vLLM on a GPU, if it is installed
    tensor_parallel: PositiveInt = 1  # for vLLM: the GPUs of each generator
    # how much of its GPUs an engine fills; if null, or they are shared, `cache_tokens` applies
    gpu_memory: float | None = Field(0.85, gt=0, le=1)
    temperature: PositiveFloat = 1.0  # for training's rollouts; top-p and top-k are refused
    # the size of the KV cache; where `gpu_memory` applies, the least that the torch engine takes
    cache_tokens: PositiveInt = 32_768
    batch_tokens: PositiveInt = 1024  # the most in one forward pass
    max_groups: PositiveInt = 64  # training groups at once in each generator

    @model_validator(mode="before")
    @classmethod
    def _refuses_truncation(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() & {"top_p", "top_k"}:
            raise ValueError(
                "top_p and top_k are refused: the learner scores the whole vocabulary, "
                "so truncated sampling would bias every importance weight"
            )
        return value

    @model_validator(mode="after")
    def _can_be_started(self) -> Self:
        if self.max_workers and self.max_workers < self.workers:
            raise ValueError("max_workers must be at least workers, which is the minimum")
        if self.tensor_parallel > 1 and self.engine == "torch":
            raise ValueError("tensor_parallel above 1 needs the vllm engine")
        return self


class JudgesConfig(Section):
    workers: PositiveInt = 1  # how many there are


class FlowConfig(Section):
    """See docs/architecture.md#admission-and-staleness for the rules."""

    groups_per_step: PositiveInt = 8  # problems in a batch
    max_staleness: NonNegativeInt = 1  # how many versions old a trained token may be; 0 is synchronous
    max_queue_bytes: PositiveInt = 2**30  # new work is held back while the waiting groups take this much
    lease_s: PositiveFloat = 1200  # a group with no result after this long is taken back
    attempts: PositiveInt = 3  # failed tries after which a problem is dropped


class LearnerConfig(Section):
    """See docs/cluster.md#plan-first for the memory that it needs."""

    workers: PositiveInt = 1  # data-parallel ranks, each with one GPU if any are used
    lr: PositiveFloat = 1e-6  # the learning rate, after the warm-up
    # `linear` and `cosine` fall towards 0 at `run.steps`
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0  # steps over which the rate rises to `lr`
    weight_decay: NonNegativeFloat = 0.01  # AdamW's
    grad_clip: PositiveFloat = 1.0  # the norm that the gradient is clipped to
    micro_batch_tokens: PositiveInt = 4096  # the most in one pack; a longer path gets a pack of its own
    updates_per_step: PositiveInt = 1  # optimizer updates that a batch is cut into, by whole groups
    zero: int = Field(1, ge=1, le=3)  # DeepSpeed's ZeRO stage
    # what moves to the host's memory; `all` needs stage 3
    offload: Literal["none", "optimizer", "all"] = "none"
    recompute: bool = False  # activation checkpointing
    # where the model allows, `auto` is FlexAttention on a GPU, and on a CPU blocks that see only ancestors
    attention: Literal["auto", "flex", "sdpa"] = "auto"
    # a larger `learner/sampler_gap` at step 1 stops the run; if null, see docs/models.md#the-first-step
    max_first_gap: PositiveFloat | None = None

    @model_validator(mode="after")
    def _can_offload(self) -> Self:
        if self.offload == "all" and self.zero != 3:
            raise ValueError("offload=all moves the weights too, which needs learner.zero=3")
        return self


class ClusterConfig(Section):
    """See docs/cluster.md for placement and autoscaling."""

    # the most for the fewest generators, the learner and local models; with `divide`, the retriever too
    gpus: PositiveInt | None = None
    # keys that are changed to suit the GPUs, until you set them; see docs/cluster.md#dividing-the-gpus
    divide: list[DividedKey] = []
    placement_s: PositiveFloat = 1800  # the longest that a role waits for a node
    scale_s: PositiveFloat = 120  # the time over which scaling is judged
    silence_s: PositiveFloat = 300  # a role that is silent for this long counts as dead
