"""TRL's GRPOTrainer on the task of `two-hops`. `end_to_end` runs it, after `make setup-peers`."""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from generate import GenerateEngine
from sides import device
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import PATHS, Workload

from raypipe.expansion.random_branches import RandomBranches
from raypipe.tree import tokens_of


class Clock(TrainerCallback):
    """It stands still during an evaluation."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.began_at = 0.0
        self.sampling_s: list[float] = []
        self.exact_match: dict[int, float] = {}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started, self.began_at = time.monotonic(), self.began_at or time.time()

    def on_step_end(self, _: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        self.seconds.append(time.monotonic() - self._started)
        step = state.global_step
        if given.target and step % given.every == 0:
            self.exact_match[step] = work.exact_match(model.state_dict(), given.questions)
            control.should_training_stop |= self.exact_match[step] >= given.target
        control.should_training_stop |= step == given.steps
        print(f"TRL step {step}: {self.seconds[-1]:.1f} s {self.exact_match.get(step, '')}", flush=True)


def roll_out(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
    assert prompts == [each for each in prompts[::PATHS] for _ in range(PATHS)]
    model = trainer.model
    if sampler is not None:  # Or autocast would convert every weight for each token.
        (model := sampler).load_state_dict(trainer.model.state_dict())
    problems = [by_question[question] for question in prompts[::PATHS]]
    timed = asyncio.run(work.grow(GenerateEngine(model, work.tokenizer), RandomBranches(PATHS), problems))
    clock.sampling_s.append(timed.seconds)
    paths = [path for group in timed.groups for path in group.kept_paths()]
    return {
        "prompt_ids": [path[0].observation_ids for path in paths],
        "completion_ids": [tokens_of(path[1:]) for path in paths],
        "logprobs": None,
        "env_mask": [
            [bit for node in path[1:] for bit in [1] * len(node.action_ids) + [0] * len(node.observation_ids)]
            for path in paths
        ],
        "scored": [path[-1].reward for path in paths],
    }


def reward(scored: list[float], **_: Any) -> list[float]:
    return scored


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("out", type=Path)
    defaults = {
        "--steps": 2,
        "--seed": 0,
        "--every": 4,
        "--micro-batch": 4,
        "--target": 0.0,
        "--questions": 120,
    }
    for option, default in defaults.items():
        flags.add_argument(option, type=type(default), default=default)
    given, work, clock = flags.parse_args(), Workload(), Clock()
    recipe, model = work.recipe, work.model()
    sampler = work.model() if model.dtype == torch.bfloat16 else None
    by_question = {each.question: each for each in work.splits["train"]}
    questions = random.Random(given.seed).sample(list(by_question), len(by_question))
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            use_cpu=device() == "cpu",
            bf16=sampler is not None,  # Over fp32 master weights, as ours.
            gradient_checkpointing=False,
            beta=0.0,
            num_generations=PATHS,
            per_device_train_batch_size=given.micro_batch,
            gradient_accumulation_steps=PATHS * recipe.flow.groups_per_step // given.micro_batch,
            max_completion_length=recipe.env.max_context_tokens,
            temperature=recipe.generator.temperature,
            learning_rate=recipe.learner.lr,
            lr_scheduler_type=recipe.learner.schedule,
            weight_decay=recipe.learner.weight_decay,
            optim="adamw_torch_fused",
            max_steps=recipe.run.steps,
            seed=given.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        GRPOTrainer(
            model.float(),
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": questions}),
            processing_class=work.tokenizer.pretrained,
            rollout_func=roll_out,
            callbacks=[clock],
        ).train()
    given.out.write_text(json.dumps({name: value for name, value in vars(clock).items() if name[0] != "_"}))
