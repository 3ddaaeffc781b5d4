"""What each role that runs a model asks of the cluster."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from raypipe.config.method import LearnedRewardConfig
from raypipe.config.recipe import Recipe
from raypipe.config.roles import LlmJudgeConfig
from raypipe.evaluation.maths import check_maths
from raypipe.launch.division import divide_gpus, with_division
from raypipe.launch.nvidia import check_driver
from raypipe.services.base import Resources
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError

# If the head node has this resource, each role has its own nodes, marked by the resource raypipe_ROLE.
ROLE_NODES = "raypipe_roles"
_WORKER_KEYS = {"generator.workers", "learner.workers"}
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass(frozen=True)
class Role:
    """A kind of worker: how many there are, and the resources that each needs."""

    name: str
    min_workers: int
    max_workers: int
    cpus: float  # for each worker, as is `gpus`
    gpus: float
    nodes: str | None = None  # the kind of node that it must run on
    neighbours: int = 1  # other roles that may be computing on its node's cores
    has_model: bool = True  # whether it runs a language model, and so needs a share of those cores

    @property
    def node_kind(self) -> dict[str, float]:
        """Return the custom Ray resource that puts a worker on its kind of node, if it has one."""
        return {f"raypipe_{self.nodes}": 1} if self.nodes else {}

    @property
    def needs(self) -> dict[str, float]:
        """Return all the resources that one worker needs, by Ray's names."""
        amounts = {"CPU": self.cpus, "GPU": self.gpus, **self.node_kind}
        return {name: amount for name, amount in amounts.items() if amount}

    def describe_needs(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.needs.items())

    def threads(self, cores: float) -> int:
        """Return the number of threads for one worker, on a node with this many cores."""
        return max(1, int(cores) // (1 + self.neighbours) // min(self.min_workers, 8))


@dataclass(frozen=True)
class Layout:
    """The division of a cluster among a job's roles."""

    recipe: Recipe  # with every `auto` device and engine resolved
    is_local: bool  # whether the job is on this one machine, which only the driver can tell
    generator: Role
    learner: Role
    served: dict[str, Role]  # the services on Ray Serve, by their recipe section
    division: dict[str, int] = field(default_factory=dict)  # the values chosen for keys of `cluster.divide`
    learner_goes_first: bool = False  # whether other roles must wait until the learner has been placed

    @property
    def has_lone_learner(self) -> bool:
        """Return whether the learner is one worker on this machine, and so runs without Ray Train.

        There is nothing to coordinate, and Ray Train's five processes would double the time to start.
        """
        return self.is_local and self.learner.min_workers == 1

    @property
    def roles(self) -> list[Role]:
        return [self.generator, self.learner, *self.served.values()]


def lay_out(recipe: Recipe, resources: Mapping[str, float], can_grow: bool, trains: bool = True) -> Layout:
    """Divide a cluster among the roles.

    `resources` are what the cluster has now. A cluster that can grow is also asked for what it lacks.
    """
    gpus = int(resources.get("GPU", 0))
    recipe = _with_devices(recipe, "cuda" if gpus else "cpu")
    available = math.inf if can_grow else gpus
    division = _division(recipe, available, ROLE_NODES in resources, trains)
    recipe = with_division(recipe, division)
    generator, learners = recipe.generator, recipe.learner.workers if trains else 0
    services, served = make_task(recipe).services(trains), _served(recipe, trains)
    # The retriever's GPUs count against `cluster.gpus` only where the workers are chosen here.
    if division.keys() & _WORKER_KEYS and ROLE_NODES not in resources:
        available = min(available, recipe.cluster.gpus or math.inf)
    share = _gpu_share(recipe, learners, served, available)
    if 0 < share < 1:
        # An engine measures what is free on the whole GPU, so beside another role tokens size its cache.
        recipe = recipe.model_copy(update={"generator": generator.model_copy(update={"gpu_memory": None})})

    def nodes(kind: str | None) -> str | None:
        return kind if ROLE_NODES in resources else None

    # On shared nodes, each worker asks for so little CPU that any number of workers fit together.
    cores = max(resources.get("CPU", 0), 1)
    shared_cpus = max(0.001, round(min(0.25, cores / (generator.workers + learners) / 2), 3))
    cpus = 1 if ROLE_NODES in resources else shared_cpus

    def role_of(name: str, needs: Resources) -> Role:
        own_cpus = cpus if can_grow and needs.nodes else 0
        own_gpus = (share or 1) if needs.device == "cuda" else needs.gpus
        return Role(
            name,
            1,
            needs.max_replicas,
            own_cpus,
            own_gpus,
            nodes(needs.nodes),
            int(trains),
            bool(needs.device),
        )

    min_max = generator.workers, generator.max_workers or generator.workers
    generator_gpus = share * _model_gpus(recipe)
    generator_nodes = None if recipe.model.endpoint else nodes("generator")
    return Layout(
        recipe,
        not can_grow,
        Role("generator", *min_max, cpus, generator_gpus, generator_nodes, int(trains)),
        Role("learner", learners, learners, cpus, share, nodes("learner")),
        {section: role_of(services[section].name, needs) for section, needs in served.items()},
        division,
    )


def sizing_keys(recipe: Recipe, trains: bool) -> str:
    """Return the keys that decide how much the roles ask for, with their values, for a message."""
    keys = {f"{section}.gpus": needs.gpus for section, needs in _served(recipe, trains).items() if needs.gpus}
    keys["generator.workers"] = recipe.generator.workers
    if recipe.generator.tensor_parallel > 1:
        keys["generator.tensor_parallel"] = recipe.generator.tensor_parallel
    if trains:
        keys["learner.workers"] = recipe.learner.workers
    return ", ".join(f"{key} = {value}" for key, value in keys.items())


def settle_judge(config: LlmJudgeConfig, device: str) -> LlmJudgeConfig:
    """Return the judge's settings with `auto` resolved. An `auto` device becomes `device`."""
    device = device if config.device == "auto" else config.device
    return config.model_copy(update={"device": device, "engine": _engine(config.engine, device)})


def _with_devices(recipe: Recipe, default: str) -> Recipe:
    generator = recipe.generator
    device = default if recipe.model.device == "auto" else recipe.model.device
    engine = _engine(
        "torch" if recipe.run.deterministic else generator.engine, device, generator.tensor_parallel
    )
    if engine == "torch" and generator.tensor_parallel > 1:
        raise InputError("generator.tensor_parallel above 1 needs generator.engine=vllm.")
    settled: dict[str, object] = {
        "model": recipe.model.model_copy(update={"device": device}),
        "generator": generator.model_copy(update={"engine": engine}),
        "llm_judge": recipe.llm_judge and settle_judge(recipe.llm_judge, device),
    }
    if isinstance(recipe.reward, LearnedRewardConfig) and recipe.reward.device == "auto":
        settled["reward"] = recipe.reward.model_copy(update={"device": device})
    return recipe.model_copy(update=settled)


def _engine(choice: str, device: str, tensor_parallel: int = 1) -> str:
    if choice != "auto":
        return choice
    return "vllm" if device == "cuda" and (tensor_parallel > 1 or find_spec("vllm")) else "torch"


def _served(recipe: Recipe, trains: bool) -> dict[str, Resources]:
    services = make_task(recipe).services(trains)
    return {section: needs for section, service in services.items() if (needs := service.resources())}


def _division(recipe: Recipe, available: float, has_role_nodes: bool, trains: bool) -> dict[str, int]:
    """Return the values for `cluster.divide`, once the services that cannot be divided have their GPUs."""
    if recipe.model.device != "cuda":
        return {}
    served, limit = _served(recipe, trains), recipe.cluster.gpus or math.inf
    own = sum(needs.gpus for needs in served.values())
    models = sum(needs.device == "cuda" for needs in served.values())
    if has_role_nodes:  # The retriever's nodes are of no use to another role, and may have small GPUs.
        return divide_gpus(recipe, min(available - own, limit) - models, 0, trains)
    workers = recipe.generator.workers * recipe.generator.tensor_parallel + trains * recipe.learner.workers
    if _WORKER_KEYS.isdisjoint(recipe.cluster.divide) and workers + models >= limit:
        limit = math.inf  # The user's own workers take all of it, so the retriever was not meant to count.
    retriever = served["retriever"].gpus if "retriever" in served else 0
    return divide_gpus(recipe, min(available, limit) - (own - retriever) - models, retriever, trains)


def _model_gpus(recipe: Recipe) -> int:
    """Return the GPUs that one generator's model spans, if it runs on any."""
    return 0 if recipe.model.endpoint else recipe.generator.tensor_parallel


def _gpu_share(recipe: Recipe, learners: int, served: Mapping[str, Resources], gpus: float) -> float:
    """Return the part of a GPU that each worker gets: 0 on a CPU, and under 1 when there are too few."""
    for section, needs in served.items():
        if needs.gpus > gpus:
            raise InputError(f"{section}.gpus is {needs.gpus}, but there are {gpus} GPUs. Lower it.")
        gpus -= needs.gpus
    own = sum(needs.gpus for needs in served.values())
    gpus = min(gpus, recipe.cluster.gpus or math.inf)
    models = [section for section, needs in served.items() if needs.device == "cuda"]
    if recipe.model.device != "cuda":
        if len(models) > gpus:
            raise InputError(f"{models[-1]}.device is cuda, but no GPU is left for it. Set it to cpu.")
        return 0
    generator = recipe.generator
    needed = generator.workers * _model_gpus(recipe) + learners + len(models)
    if gpus >= needed:
        return 1
    if gpus == 0 or learners > 1 or generator.tensor_parallel > 1:  # NCCL cannot put two ranks on one GPU.
        raise InputError(
            f"The roles need {needed + own} GPUs, and do not fit on {gpus + own} GPUs. They have "
            f"{sizing_keys(recipe, learners > 0)}{''.join(f', and one GPU for {each}' for each in models)}. "
            "Lower those, or set model.device=cpu."
        )
    return math.floor(1000 / math.ceil(needed / gpus)) / 1000


def this_machine() -> dict[str, float]:
    """Return this machine's CPU and GPU counts, by Ray's names, without starting Ray."""
    gpus = 0
    if any(Path(device).exists() for device in _GPU_DRIVERS):
        import torch  # Imported only if there is a GPU driver, since it takes seconds.

        gpus = torch.cuda.device_count()
    return {"CPU": os.cpu_count() or 1, "GPU": gpus}


def check_installed(layout: Layout) -> None:
    """Raise InputError if the run needs vLLM, math-verify or a newer NVIDIA driver, and that is missing."""
    if layout.is_local and any(role.gpus for role in layout.roles):
        check_driver()
    if layout.recipe.is_maths:
        check_maths()
    check_engine("generator", layout.recipe.generator.engine)
    if (judge := layout.recipe.llm_judge) and not judge.url:
        check_engine("llm_judge", judge.engine)


def check_engine(section: str, engine: str) -> None:
    if engine == "vllm" and not find_spec("vllm"):
        raise InputError(
            "vLLM is not installed. Run `make setup-gpu` in a checkout, or `pip install 'raypipe[gpu]'`, "
            f"or set {section}.engine=torch."
        )
