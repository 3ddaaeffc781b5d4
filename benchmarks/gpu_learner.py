"""The parts of gpu.py that run the learner's passes: packs against padded batches, and Dynamo's graphs."""

import random
from contextlib import nullcontext
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from gpu_workload import Workload
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from raypipe.learning.flex_attention import MAX_GRAPHS
from raypipe.learning.loss import Tokens, token_losses, weigh
from raypipe.learning.packing import Path, pack_paths
from raypipe.learning.scorer import Scorer
from raypipe.learning.shortcuts import Shortcuts
from raypipe.models.architectures import set_attention

_PPO = SimpleNamespace(kind="ppo", clip_low=0.2, clip_high=0.2, dual_clip=3.0, kl=0, entropy=0)
vars(_PPO).update(importance_level="token", importance_cap=2.0, importance_band=None)


def learner(work: Workload, deadline: float) -> dict[str, Any]:
    """Time the gradient of one batch, from packed trees and from transformers' own padded batches."""
    model, paths = work.model(), _paths(work)
    scorer = Scorer(model, work.device.type)
    faults = scorer.confirm(lambda pack: scorer(pack, 1.0)[0])
    sides = {"packed": partial(_packed, scorer, work), "padded": partial(_padded, model, work)}
    packs, batches = pack_paths(paths, work.batch_tokens), _batches(paths, work.batch_tokens)
    # Two packs' worth of paths compile the kernels, and show whether both sides compute the same thing.
    sample, gradients, warm_up = [path for pack in packs[:2] for path in pack.paths], {}, {}
    for name, side in sides.items():
        warm_up[name] = work.seconds(partial(side, sample))
        gradients[name] = [each.grad for each in model.parameters()]
    gap = _norm(map(torch.sub, *gradients.values())) / _norm(gradients["padded"])
    gradients.clear()
    rounds = work.in_turn({name: lambda _, side=side: side(paths) for name, side in sides.items()}, deadline)
    seconds, tokens = {name: median(each) for name, each in rounds.items()}, sum(len(p.tokens) for p in packs)
    body, head = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    flops = 6 * (body * tokens + head * sum(len(set(pack.sources)) for pack in packs)) / seconds["packed"]
    peak = _matrix_peak(work, model.dtype)
    return {
        "speed_up": seconds["padded"] / seconds["packed"],
        "share_of_peak": flops / peak,
        "peak_tflops": peak / 1e12,
        "gradient_gap": gap,
        "seconds": rounds,
        "warm_up_seconds": warm_up,
        "paths": len(paths),
        "packed_tokens": tokens,
        "path_tokens": sum(len(path.tokens) - 1 for path in paths),
        "padded_tokens": sum(len(batch) * _width(batch) for batch in batches),
        "shortcuts": [each.name for each in scorer.shortcuts],
        "dropped_shortcuts": {shortcut.name: fault for shortcut, fault in faults.items()},
    }


def flex(work: Workload, deadline: float) -> dict[str, Any]:
    """Run FlexAttention on packs of many sizes, and count all the graphs that this process has compiled."""
    is_gpu, paths = work.device.type == "cuda", _paths(work)
    shortcuts = Shortcuts.TREES | Shortcuts.FUSED_HEAD | Shortcuts.FLEX
    scorer = Scorer(work.model(), work.device.type, shortcuts=shortcuts)
    short = [Path([1, 2, last, 5], [3], [], 1.0) for last in (3, 4)]
    packs = pack_paths(short, 8)
    packs += [pack for parts in (4, 2, 1) for pack in pack_paths(paths, work.batch_tokens // parts)[:2]]
    # On a CPU the kernel takes a minute to compile, and has no backward pass.
    with nullcontext() if is_gpu else torch.compiler.set_stance(force_backend="eager"):
        for pack in packs:
            with torch.no_grad():
                scorer(pack, 1.0)
            if is_gpu:
                scorer(pack, 1.0)[0].sum().backward()
    sizes = sorted({len(pack.tokens) for pack in packs})
    return {"graphs": counters["stats"]["unique_graphs"], "max_graphs": MAX_GRAPHS, "pack_sizes": sizes}


def _paths(work: Workload) -> list[Path]:
    rng, paths = random.Random(0), []
    for episode in (episode for tree in work.trees(seed=0) for episode in tree.episodes()):
        tokens: list[int] = []
        written: list[int] = []
        for turn in episode:
            written += range(len(tokens), len(tokens) + len(turn.action))
            tokens += turn.action + turn.observation
        paths.append(Path(tokens, written, [], advantage=rng.gauss(0, 1)))
    return weigh(paths, "token")


def _packed(scorer: Scorer, work: Workload, paths: list[Path]) -> None:
    scorer.zero_grad()
    for pack in pack_paths(paths, work.batch_tokens, scorer.shortcuts.batching):
        _backward(pack.paths, scorer(pack, 1.0)[0])


def _padded(model: PreTrainedModel, work: Workload, paths: list[Path]) -> None:
    """Pad on the right, which needs no mask, and so leaves transformers its fastest attention kernel."""
    model.zero_grad()
    set_attention(model, "sdpa")
    for batch in _batches(paths, work.batch_tokens):
        ids = pad_sequence([torch.tensor(path.tokens) for path in batch], batch_first=True).to(work.device)
        written = [(row, at) for row, path in enumerate(batch) for at in path.written]
        rows, places = torch.tensor(written, device=work.device).unbind(1)
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[rows, places - 1]
        _backward(batch, logits.float().log_softmax(-1).gather(1, ids[rows, places, None])[:, 0])


def _backward(paths: list[Path], logprobs: torch.Tensor) -> None:
    values = [(path.advantage, path.weight) for path in paths for _ in path.written]
    (advantages, weights), old = logprobs.new_tensor(values).unbind(1), logprobs.detach()
    losses, _ = token_losses(Tokens(logprobs, torch.zeros_like(old), old, old, None, advantages), _PPO)
    (losses @ weights).backward()


def _batches(paths: list[Path], budget: int) -> list[list[Path]]:
    """Cut the paths, in their order, into batches of at most `budget` tokens with the padding."""
    batches: list[list[Path]] = []
    for path in paths:
        if not batches or (len(batches[-1]) + 1) * _width([*batches[-1], path]) > budget:
            batches.append([])
        batches[-1].append(path)
    return batches


def _width(batch: list[Path]) -> int:
    return max(len(path.tokens) for path in batch) - 1


def _norm(tensors: Any) -> float:
    return torch.stack([each.float().norm() for each in tensors]).norm().item()


def _matrix_peak(work: Workload, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the best of several runs of large matrix products."""
    size, count = 8192 // work.shrink, 8 // work.shrink
    matrix = torch.randn(size, size, device=work.device, dtype=dtype)
    best = min(work.seconds(lambda: [matrix @ matrix.T for _ in range(count)]) for _ in range(10))
    return 2 * size**3 * count / best
