"""The learner, the torch engine and a snapshot of the weights, on one GPU with only torch and transformers.

The model has Qwen2.5-1.5B's shape and random weights, and the trees have Tree-GRPO's shape. The ratio is how
many times as fast the packed learner is as plain padded transformers. docs/gpu.md explains each figure.
"""

import argparse
import gc
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from gpu_workload import Workload

# Each part, with the share of the time limit after which it starts no further round.
PARTS = {"snapshot": 0.15, "learner": 0.5, "flex": 0.6, "engine": 0.9}
_RANKS = 8


def snapshot(work: "Workload", deadline: float) -> dict[str, Any]:
    """Time the copy of the weights to the host: as a lone rank, as one of several, and tensor by tensor."""
    from raypipe.models import buckets

    weights = list(work.model().named_parameters())
    sides = {
        "one_rank": lambda _: buckets.snapshot(weights, 0, 1),
        f"first_of_{_RANKS}_ranks": lambda _: buckets.snapshot(weights, 0, _RANKS),
        "serial": lambda _: list(buckets.in_buckets((name, value.detach()) for name, value in weights)),
    }
    first = work.seconds(lambda: sides["one_rank"](0))  # It also pins the memory, which torch then reuses.
    seconds = {name: min(each) for name, each in work.in_turn(sides, deadline).items()}
    return {
        "speed_up": seconds["serial"] / seconds["one_rank"],
        "seconds": seconds | {"first_time": first},
        "gigabytes": sum(value.nbytes for _, value in weights) / 1e9,
    }


def measure(given: argparse.Namespace, started: float, result: dict[str, Any]) -> None:
    """Add each part's figures to `result` as it ends. A part that fails does not stop the others."""
    import gpu_engine  # Imported here, so that the time limit covers torch's import.
    import gpu_learner
    import torch
    import transformers
    from gpu_workload import Workload

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not given.quick:
        print("torch finds no GPU. Pass --quick to run a tiny model on the CPU.", file=sys.stderr)
        sys.exit(2)
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in a run: cuDNN builds a plan for each new shape.
    work = Workload.of(device, given.quick)
    result["hardware"] = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    result["versions"] = {"torch": torch.__version__, "transformers": transformers.__version__}
    result["workload"] = {"questions": work.questions, "batch_tokens": work.batch_tokens}
    functions = snapshot, gpu_learner.learner, gpu_learner.flex, gpu_engine.engine
    for part in (each for each in functions if each.__name__ in given.parts):
        name = part.__name__
        print(f"{time.monotonic() - started:.0f} s: measuring {name}", file=sys.stderr, flush=True)
        try:
            result[name] = part(work, started + PARTS[name] * given.seconds)
        except Exception as error:
            traceback.print_exc()
            result["errors"][name] = f"{type(error).__name__}: {error}".splitlines()[0]
        gc.collect()
        torch.cuda.empty_cache()


def report(given: argparse.Namespace, started: float, result: dict[str, Any], output: TextIO) -> int:
    """Print the figures so far, and return the exit code."""
    unfinished = {name: "It did not end within the time limit." for name in given.parts if name not in result}
    errors, seconds = unfinished | result["errors"], time.monotonic() - started
    whole = {
        "ratio": result.get("learner", {}).get("speed_up"),
        **result,
        "errors": errors,
        "seconds": seconds,
    }
    whole = json.loads(json.dumps(whole), parse_float=lambda text: float(f"{float(text):.4g}"))
    print(json.dumps(whole) if given.json else "\n".join(_lines(whole)), file=output, flush=True)
    return 1 if errors else 0


def _lines(figures: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, dict) and value:
            yield from (f"{indent}{name}:", *_lines(value, indent + "  "))
        else:
            yield f"{indent}{name}: {value}"


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--quick", action="store_true", help="a tiny model, which also runs on a CPU")
    flags.add_argument("--json", action="store_true")
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="run only these")
    flags.add_argument("--seconds", type=float, default=460, help="the time limit (default: 460)")
    given, started, result = flags.parse_args(), time.monotonic(), {"errors": {}}
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # raypipe need not be installed.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print must not mix with the result.
    # A compiler or a kernel cannot be interrupted, so at the limit another thread reports and exits.
    limit = threading.Timer(given.seconds, lambda: os._exit(report(given, started, dict(result), output)))
    limit.start()
    try:
        measure(given, started, result)
    finally:
        limit.cancel()
        limit.join()
    return report(given, started, result, output)


if __name__ == "__main__":
    sys.exit(main())
