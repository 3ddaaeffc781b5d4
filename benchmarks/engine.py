"""The torch engine against vLLM and transformers' `generate`, on a step of `two-hops`' tree rollouts.

The ratio is of tokens sampled a second, ours over vLLM's. VLLM_CPU_OMP_THREADS_BIND=0-1 binds its threads.
"""

import asyncio
import sys
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from statistics import median

from sides import begin, in_turn, parser, peer_python, report

if __name__ == "__main__":
    python = sys.executable if find_spec("vllm") else peer_python(".venv-vllm", "setup-vllm-cpu")
    flags = parser(__doc__, rounds=3)
    flags.add_argument("--compiled", action="store_true", help="use vLLM's compiled mode")
    given = begin(flags, python)

    from generate import GenerateEngine
    from workload import Workload

    work, loop, size = Workload(), asyncio.new_event_loop(), 2 if given.quick else None
    if given.compiled:
        from vllm import AsyncEngineArgs

        check = AsyncEngineArgs.__post_init__
        AsyncEngineArgs.__post_init__ = lambda self: setattr(self, "enforce_eager", False) or check(self)

    def speed(name: str, batch: int, size: int | None = size) -> float:
        task = work.task.make_expansion(), work.problems(batch, size)
        if name == "vllm":
            timed = loop.run_until_complete(work.grow(vllm, *task))
        else:
            timed = work.grow_once(
                work.engine() if name == "ours" else GenerateEngine(work.model(), work.tokenizer), *task
            )
        return (
            sum(work.task.cost(group.nodes())["generated_tokens"] for group in timed.groups) / timed.seconds
        )

    engines = ("ours", "vllm", "generate")
    with closing(loop.run_until_complete(work.vllm(is_fixed=True))) as vllm:
        for name in engines:
            speed(name, batch=999, size=2)  # Kernels are made on first use.
        speeds = in_turn({name: partial(speed, name) for name in engines}, given.rounds)
    over = {name: [a / b for a, b in zip(speeds["ours"], speeds[name], strict=True)] for name in engines}
    report(
        given,
        median(over["vllm"]),
        ratio_to_generate=median(over["generate"]),
        tokens_a_second={name: median(values) for name, values in speeds.items()},
        by_round={name: over[name] for name in ("vllm", "generate")},
    )
