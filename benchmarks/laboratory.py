"""A task and a model on which a whole run of RL takes seconds.

An episode passes 16 doors, and takes one action at each. A door and an action are one token each. Any action
passes a plain door, where the model picks one of three moves. Only one of six keys opens a lock. Each problem
has four locks, which are its decisive turns. The reward is 1 if all four were opened, and nothing before the
end shows whether one was.

The model is pre-trained on demonstrations that know half of the locks, and guess at the others. A problem has
0 to 4 unknown locks, so at first it is solved always, or once in 6, 36, 216 or 1,296 tries. Held-out problems
are new combinations of the same doors.
"""

import random
from pathlib import Path
from typing import Literal

import torch
from tokenizers import Tokenizer as FastTokenizer
from tokenizers import models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from raypipe.agent import Agent
from raypipe.config.env import ENV_KINDS, EnvConfig
from raypipe.evaluation.metrics import COSTS
from raypipe.evaluation.predictions import Prediction
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Outcome
from raypipe.protocols.reward import Score
from raypipe.services.base import Calls
from raypipe.tasks.base import Task, ToolCall
from raypipe.tasks.reader import RowReader
from raypipe.tree import Node

TURNS = 16
PLACINGS = {"early": (0, 1, 2, 3), "spread": (2, 6, 10, 14), "late": (12, 13, 14, 15)}
PROBLEMS = 100  # in each split

MOVES, KEYS = [f"move{n}" for n in range(3)], [f"key{n}" for n in range(6)]
PLAIN = [f"door{n}" for n in range(8)]
KNOWN, UNKNOWN = [f"lock{n}" for n in range(16)], [f"lock{n}" for n in range(16, 32)]
IDS = {token: id_ for id_, token in enumerate(["<end>", "<recite>", *KEYS, *MOVES, *PLAIN, *KNOWN, *UNKNOWN])}
RIGHT_KEY = {lock: random.Random(lock).choice(KEYS) for lock in KNOWN + UNKNOWN}


class DoorsConfig(EnvConfig):
    task = f"{__name__}:DoorsTask"
    rewards = ("sum",)
    uses = ("data.seeds",)

    kind: Literal["doors"] = "doors"
    placing: Literal["early", "spread", "late"]
    max_action_tokens: int = 1
    max_context_tokens: int = 64


ENV_KINDS["doors"] = DoorsConfig


class Doors:
    """The environment and its reward. A problem's question lists its doors."""

    stop = ()
    max_action_tokens = 1

    async def root(self, problem: Problem) -> Node:
        return Node(observation_ids=[IDS[problem.question.split()[0]]], info={"question": problem.question})

    async def step(self, problem: Problem, path: list[Node], action_ids: list[int]) -> Outcome:
        if len(path) == TURNS:
            return Outcome({}, done=True)
        return Outcome({}, [IDS[problem.question.split()[len(path)]]])

    async def score(self, problem: Problem, path: list[Node]) -> Score:
        turns = zip(problem.question.split(), path[1:], strict=True)
        tried = [(node.action_ids, [IDS[RIGHT_KEY[door]]]) for door, node in turns if door not in PLAIN]
        return Score(float(all(key == right for key, right in tried)), {})


class DoorsTask(Task):
    metrics = COSTS
    reader = RowReader()

    def generate_splits(self) -> dict[str, list[Problem]]:
        placing = PLACINGS[self.recipe.env.placing]
        return {
            split: [make_problem(placing, f"{split}-{n}", unknown=n % 5) for n in range(PROBLEMS)]
            for split in ("train", "validation", "test")
        }

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> Doors:
        return Doors()

    def make_reward(self, scorers: Calls) -> Doors:
        return Doors()

    def tool_calls(self, node: Node) -> list[ToolCall]:
        return [ToolCall("try", {})] if node.action_ids else []

    async def predict(self, agent: Agent, problem: Problem) -> Prediction:
        (path,) = await self.solve(agent, problem, seed=0)
        return Prediction.of(problem, **self.cost(path))


def make_problem(placing: tuple[int, ...], name: str, unknown: int) -> Problem:
    """Return a problem with locks at these turns, of which `unknown` are unknown."""
    rng = random.Random(name)
    locks = rng.sample(rng.sample(UNKNOWN, unknown) + rng.sample(KNOWN, 4 - unknown), 4)
    doors = rng.choices(PLAIN, k=TURNS)
    for turn, lock in zip(placing, locks, strict=True):
        doors[turn] = lock
    return Problem("doors", name, " ".join(doors), ())


def demonstration(rng: random.Random, is_recital: bool) -> list[int]:
    """Return the tokens of an episode whose locks may be at any turn.

    A recital only repeats each door's name. With none, the model would not tell the unknown locks apart.
    """
    tokens = []
    for door in (rng.choice(KNOWN + UNKNOWN if rng.random() < 0.5 else PLAIN) for _ in range(TURNS)):
        action = RIGHT_KEY[door] if door in KNOWN else rng.choice(MOVES if door in PLAIN else KEYS)
        tokens += door, door if is_recital else action
    return [IDS[token] for token in (["<recite>", "<recite>", *tokens[2:]] if is_recital else tokens)]


def pretrain(folder: Path, updates: int = 300) -> None:
    """Train a Llama of 89,000 parameters on demonstrations, and save it with its tokenizer."""
    rng = random.Random(0)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=len(IDS), bos_token_id=None, eos_token_id=0, initializer_range=0.1, **sizes)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    for _ in range(updates):
        ids = torch.tensor([demonstration(rng, is_recital=n % 4 == 0) for n in range(32)])
        labels = ids.clone()
        labels[:, ::2] = -100  # The doors are not the model's to write.
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    words = FastTokenizer(models.WordLevel(IDS, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    model.save_pretrained(folder)
