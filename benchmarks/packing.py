"""The learner on packed trees, against the same learner taking one path at a time. No branch is skipped.

The ratio is the lowest, over the shapes, of the speed-up divided by the ratio of path tokens to packed ones.
"""

import time
from copy import deepcopy
from statistics import median

import torch
from sides import begin, device, in_turn, parser, report
from workload import Workload

from raypipe.expansion.random_branches import RandomBranches
from raypipe.learning import learner as learning
from raypipe.learning.packing import Pack, Path, pack_paths
from raypipe.tree import Group

SHAPES = {
    "6 chains": RandomBranches(6),
    "M=2 N=2 L=1": RandomBranches(2, 2, 1),
    "M=1 N=3 L=3": RandomBranches(1, 3, 3),
}


def one_at_a_time(paths: list[Path], *_: object) -> list[Pack]:
    return [pack for path in paths for pack in pack_paths([path], budget=1)]


def skip_nothing(groups: list[Group]) -> list[Group]:
    groups = deepcopy(groups)
    for leaf in (leaf for group in groups for leaf in group.kept_leaves()):
        leaf.advantage = leaf.advantage or 1.0
    return groups


def matrix_peak(dtype: torch.dtype) -> float:
    """FLOP/s, in the best of several products."""
    size, best = 8192 if device() == "cuda" else 2048, float("inf")
    matrix = torch.randn(size, size, device=device()).to(dtype)
    for _ in range(20):
        started = time.monotonic()
        (matrix @ matrix.T)[0, 0].item()
        best = min(best, time.monotonic() - started)
    return 2 * size**3 / best


def measure(learner: learning.Learner, groups: list[Group], rounds: int, sizes: tuple[int, int]) -> dict:
    groups, figures = skip_nothing(groups), {}

    def step(packer: object, count: int | None = None) -> float:
        learning.pack_paths, started = packer, time.monotonic()
        figures[packer] = learner.step(groups[:count], lr=0.0)
        return time.monotonic() - started

    for packer in (pack_paths, one_at_a_time):
        step(packer, 1)  # Kernels are made on first use.
    seconds = in_turn({"packed": lambda _: step(pack_paths), "paths": lambda _: step(one_at_a_time)}, rounds)
    tokens, (body, head) = figures[pack_paths], sizes
    paths = [Path.of(nodes, 0) for group in groups for nodes in group.kept_paths()]
    scored = len({tuple(path.tokens[:place]) for path in paths for place in path.written})
    return {
        "token_ratio": tokens["path_tokens"] / tokens["packed_tokens"],
        "speed_up": median(seconds["paths"]) / median(seconds["packed"]),
        "packed_tokens_a_second": tokens["packed_tokens"] / median(seconds["packed"]),
        # Of the weights' products alone, over the whole step, with the optimiser.
        "gflops": 6 * (body * tokens["packed_tokens"] + head * scored) / median(seconds["packed"]) / 1e9,
    }


if __name__ == "__main__":
    given, work, shapes = begin(parser(__doc__, rounds=2)), Workload(), {}
    model, problems = work.model(), work.problems(0, 1 if given.quick else 4)
    recorded = {name: work.grow_once(work.engine(), shape, problems).groups for name, shape in SHAPES.items()}
    sizes = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    peak, learner = matrix_peak(model.dtype) / 1e9, work.learner(model)
    for name, groups in recorded.items():
        found = measure(learner, groups, given.rounds, sizes)
        shapes[name] = found | {"share_of_peak": found["gflops"] / peak}
    ratio = min(each["speed_up"] / each["token_ratio"] for each in shapes.values())
    report(given, ratio, shapes=shapes, peak_gflops=peak)
