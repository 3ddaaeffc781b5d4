"""The part of gpu.py that samples whole trees, with the torch engine and with transformers' `generate`."""

import asyncio
import itertools
from contextlib import closing
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
from gpu_workload import Turn, Workload
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from raypipe.engines.torch_engine import TorchEngine
from raypipe.protocols.engine import Request


def engine(work: Workload, deadline: float) -> dict[str, Any]:
    """Time the sampling of every turn of a batch of trees. Each turn has the length that its tree gives."""
    # `generate` needs the other half of the GPU.
    config = SimpleNamespace(cache_tokens=32_768, batch_tokens=work.batch_tokens, gpu_memory=0.5)
    plain, batches = work.model(), [work.trees(seed) for seed in range(work.max_rounds)]
    sampled: dict[str, list[int]] = {"engine": [], "generate": []}
    served = TorchEngine(work.model(), SimpleNamespace(eos_ids=()), config)
    with closing(served), asyncio.Runner() as runner:
        warm_up = [Turn([], [1] * 50, [Turn([2] * 4, []), Turn([3] * 5, [])])]
        runner.run(_with_engine(served, warm_up))
        _with_generate(plain, warm_up)
        sides = {
            "engine": lambda n: sampled["engine"].append(runner.run(_with_engine(served, batches[n]))),
            "generate": lambda n: sampled["generate"].append(_with_generate(plain, batches[n])),
        }
        seconds = work.in_turn(sides, deadline)
    rates = {name: median(n / s for n, s in zip(sampled[name], seconds[name], strict=True)) for name in sides}
    return {
        "speed_up": rates["engine"] / rates["generate"],
        "sampled_tokens_a_second": rates,
        "sampled_tokens": sampled,
        "seconds": seconds,
        "cache_tokens": served.cache_tokens,
    }


async def _with_engine(served: TorchEngine, trees: list[Turn]) -> int:
    """Sample each turn as soon as its parent has ended, and return the number of sampled tokens."""
    seeds = itertools.count()

    async def play(turn: Turn, context: list[int]) -> int:
        ids: list[int] = []
        if turn.action:
            ids = (await served.generate(Request(context, len(turn.action), 1.0, next(seeds)))).ids
        context = context + ids + turn.observation
        return len(ids) + sum(await asyncio.gather(*(play(child, context) for child in turn.children)))

    return sum(await asyncio.gather(*(play(tree, []) for tree in trees)))


@torch.no_grad()
def _with_generate(model: PreTrainedModel, trees: list[Turn]) -> int:
    """Sample the turns of each depth as one left-padded batch, and return the number of tokens kept."""
    level, count = [(turn, tree.observation) for tree in trees for turn in tree.children], 0
    while level:
        rows = [torch.tensor(context) for _, context in level]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(model.device)
        output = model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(len(turn.action) for turn, _ in level),
            do_sample=True,
            top_k=0,
            pad_token_id=0,
        )
        following = []
        for (turn, context), row in zip(level, output[:, ids.shape[1] :].tolist(), strict=True):
            action = row[: len(turn.action)]
            count += len(action)
            following += [(child, context + action + turn.observation) for child in turn.children]
        level = following
    return count
