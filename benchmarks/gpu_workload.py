"""What the parts of gpu.py share: a model with random weights, trees of the papers' lengths, and a timer."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen2Config

QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
TINY = QWEN_1_5B | {"vocab_size": 512, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 6}
# As in configs/tree-grpo/_base.yaml.
_TREES, _BRANCHES, _MAX_SEARCHES, _MAX_TOKENS = 2, 2, 3, 500
# These are assumed. They give about 1,450 tokens a path.
_INSTRUCTION, _QUESTION, _MEDIAN_ACTION, _MIN_OBSERVATION = 160, (15, 40), 90, 420


@dataclass
class Turn:
    """A node of a tree: what the model wrote, and then what it read. A root holds only its prompt."""

    action: list[int]
    observation: list[int]
    children: list["Turn"] = field(default_factory=list)

    def episodes(self) -> Iterator[list["Turn"]]:
        """Yield the turns from this one to each leaf."""
        if not self.children:
            yield [self]
        for child in self.children:
            yield from ([self, *rest] for rest in child.episodes())


@dataclass(frozen=True)
class Workload:
    """The sizes of one benchmark. `shrink` divides the length of every text."""

    device: torch.device
    shape: dict[str, int]
    questions: int
    batch_tokens: int
    shrink: int
    max_rounds: int

    @classmethod
    def of(cls, device: torch.device, is_quick: bool) -> "Workload":
        """Return a tiny workload, or one with 32 questions and passes of 8,192 tokens for each 80 GB."""
        if is_quick:
            return cls(device, TINY, questions=3, batch_tokens=768, shrink=8, max_rounds=1)
        tens = min(8, round(torch.cuda.mem_get_info(device)[1] / 2**30 / 10))
        return cls(device, QWEN_1_5B, 4 * tens, 1024 * tens, shrink=1, max_rounds=3)

    def model(self) -> PreTrainedModel:
        """Return a new model, with the same weights each time. It is in bf16 on a GPU."""
        torch.manual_seed(0)
        config = Qwen2Config(**self.shape, tie_word_embeddings=True)
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()

    def trees(self, seed: int, questions: int | None = None) -> list[Turn]:
        """Return Tree-GRPO's trees of random tokens: each is an episode, with branches from random turns."""
        rng = random.Random(seed)

        def text(length: int) -> list[int]:
            return rng.choices(range(self.shape["vocab_size"]), k=max(1, length // self.shrink))

        def finish(turn: Turn, depth: int) -> list[Turn]:
            """Add the rest of an episode after `turn`, and return the turns that could be continued."""
            action = text(min(_MAX_TOKENS, int(rng.lognormvariate(math.log(_MEDIAN_ACTION), 0.5))))
            is_last = depth > 0 and rng.randint(depth, _MAX_SEARCHES) == depth  # Each count is as likely.
            child = Turn(action, [] if is_last else text(rng.randint(_MIN_OBSERVATION, _MAX_TOKENS)))
            turn.children.append(child)
            return [turn] if is_last else [turn, *finish(child, depth + 1)]

        instruction, roots = text(_INSTRUCTION), []
        for _ in range(questions or self.questions):
            prompt = instruction + text(rng.randint(*_QUESTION))
            for _ in range(_TREES):
                roots.append(Turn([], prompt))
                for depth, turn in rng.choices(list(enumerate(finish(roots[-1], 0))), k=_BRANCHES):
                    finish(turn, depth)
        return roots

    def seconds(self, run: Callable[[], Any]) -> float:
        """Return how long a call takes, with the work that it leaves on the GPU."""
        wait = torch.cuda.synchronize if self.device.type == "cuda" else torch.cpu.synchronize
        wait()
        started = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - started

    def in_turn(self, sides: dict[str, Callable[[int], Any]], deadline: float) -> dict[str, list[float]]:
        """Time each side on each round's number. A further round starts only if it should end in time."""
        found: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(self.max_rounds):
            for name in list(sides)[:: -1 if number % 2 else 1]:  # So that a drift favours neither.
                found[name].append(self.seconds(lambda name=name, number=number: sides[name](number)))
            if time.monotonic() + sum(each[-1] for each in found.values()) > deadline:
                break
        return found
