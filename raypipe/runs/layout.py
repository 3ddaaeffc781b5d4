"""What each role that runs a model asks of the cluster."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from raypipe.config.recipe import DenseConfig, Recipe
from raypipe.errors import InputError

# A head that offers this resource says that each role has nodes of its own, which offer raypipe_ROLE.
ROLE_NODES = "raypipe_roles"


@dataclass(frozen=True)
class Role:
    name: str
    fewest: int
    most: int
    cpus: float  # of each worker
    gpus: float
    has_own_nodes: bool

    @property
    def node_kind(self) -> dict[str, float]:
        return {f"raypipe_{self.name}": 1} if self.has_own_nodes else {}

    @property
    def needs(self) -> dict[str, float]:
        """All that one worker asks for, by Ray's names."""
        asked = {"CPU": self.cpus, "GPU": self.gpus, **self.node_kind}
        return {name: amount for name, amount in asked.items() if amount}

    def threads(self, cores: float) -> int:
        """On a node with that many cores, which the generators and the learner may be sharing."""
        return max(1, int(cores) // 2 // min(self.fewest, 8))


@dataclass(frozen=True)
class Layout:
    recipe: Recipe  # with the device and the engine settled
    is_local: bool  # Only the driver can tell.
    generator: Role
    learner: Role
    retriever: Role


def lay_out(recipe: Recipe, resources: Mapping[str, float], can_grow: bool) -> Layout:
    """`resources` are what the cluster has now. One that can grow is asked for what it lacks, too."""
    generator, learners = recipe.generator, recipe.learner.workers
    gpus = int(resources.get("GPU", 0))
    device = recipe.model.device if recipe.model.device != "auto" else "cuda" if gpus else "cpu"
    engine = generator.engine
    if engine == "auto":
        engine = (
            "vllm" if device == "cuda" and (generator.tensor_parallel > 1 or find_spec("vllm")) else "torch"
        )
    if engine == "torch" and generator.tensor_parallel > 1:
        raise InputError("generator.tensor_parallel above 1 needs generator.engine=vllm.")

    retriever_gpus = recipe.retriever.gpus if isinstance(recipe.retriever, DenseConfig) else 0
    room = math.inf if can_grow else gpus - retriever_gpus
    if room < 0:
        raise InputError(f"retriever.gpus is {retriever_gpus}, but there are {gpus} GPUs. Lower it.")
    share = _gpu_share(recipe, min(room, recipe.cluster.gpus or math.inf)) if device == "cuda" else 0
    own_nodes = ROLE_NODES in resources
    # Elsewhere, few enough that any number of workers fits beside one another.
    cores = max(resources.get("CPU", 0), 1)
    cpus = 1 if own_nodes else max(0.001, round(min(0.25, cores / (generator.workers + learners) / 2), 3))
    # vLLM measures what is free on the whole GPU, so beside another role its cache is sized in tokens.
    gpu_memory = None if 0 < share < 1 else generator.gpu_memory
    settled = {
        "model": recipe.model.model_copy(update={"device": device}),
        "generator": generator.model_copy(update={"engine": engine, "gpu_memory": gpu_memory}),
    }
    most = generator.max_workers or generator.workers
    return Layout(
        recipe.model_copy(update=settled),
        not can_grow,
        Role("generator", generator.workers, most, cpus, share * generator.tensor_parallel, own_nodes),
        Role("learner", learners, learners, cpus, share, own_nodes),
        Role(
            "retriever", 1, recipe.retriever.max_workers, cpus if can_grow else 0, retriever_gpus, own_nodes
        ),
    )


def _gpu_share(recipe: Recipe, gpus: float) -> float:
    """1, or the part of a GPU that each worker gets when there are too few."""
    generator, learners = recipe.generator, recipe.learner.workers
    needed = generator.workers * generator.tensor_parallel + learners
    if gpus >= needed:
        return 1
    if gpus == 0 or learners > 1 or generator.tensor_parallel > 1:  # NCCL cannot put two ranks on one GPU.
        raise InputError(
            f"The generators and the learner need {needed} GPUs, and do not fit on {gpus} GPUs. "
            "Lower generator.workers or learner.workers, or set model.device=cpu."
        )
    return math.floor(1000 / math.ceil(needed / gpus)) / 1000


def this_machine() -> dict[str, float]:
    import psutil
    import torch

    return {"CPU": psutil.cpu_count() or 1, "GPU": torch.cuda.device_count()}


def check_installed(layout: Layout) -> None:
    if layout.recipe.generator.engine == "vllm" and not find_spec("vllm"):
        raise InputError("vLLM is not installed. Run `make setup-gpu`, or set generator.engine=torch.")
