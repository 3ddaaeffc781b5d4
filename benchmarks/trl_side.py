"""TRL's GRPOTrainer on a workload. `end_to_end` runs it, after `make setup-peers`."""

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


class Clock(TrainerCallback):
    """It stands still during an evaluation."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.began_at = 0.0
        self.sampling_s: list[float] = []
        self.turns: list[int] = []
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


def engine_for(model: Any) -> Any:
    """Return the sampler, with the trainer's present weights."""

    async def weights() -> Any:
        yield {name: each.detach().to(dtype) for name, each in model.named_parameters()}

    if given.sampler == "vllm":
        loop.run_until_complete(sampler.update_weights(len(clock.seconds), weights()))
        return sampler
    if dtype == torch.bfloat16:  # Or autocast would convert every weight for each token.
        sampler.load_state_dict(model.state_dict())
    return GenerateEngine(sampler if dtype == torch.bfloat16 else model, work.tokenizer)


def roll_out(prompts: list[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
    assert prompts == [each for each in prompts[::PATHS] for _ in range(PATHS)]
    started, problems = time.monotonic(), [by_id[name] for name in prompts[::PATHS]]
    timed = loop.run_until_complete(work.grow(engine_for(trainer.model), RandomBranches(PATHS), problems))
    clock.sampling_s.append(time.monotonic() - started)
    paths = [path for group in timed.groups for path in group.kept_paths()]
    clock.turns += [len(path) - 1 for path in paths]
    return {
        "prompt_ids": [path[0].observation_ids for path in paths],
        "completion_ids": [
            [id_ for node in path[1:] for id_ in node.action_ids + node.observation_ids] for path in paths
        ],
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
        "--workload": "two-hops",
        "--sampler": "vllm",
        "--steps": 2,
        "--seed": 0,
        "--every": 4,
        "--micro-batch": 4,
        "--target": 0.0,
        "--questions": 120,
    }
    for option, default in defaults.items():
        flags.add_argument(option, type=type(default), default=default)
    given, clock, loop = flags.parse_args(), Clock(), asyncio.new_event_loop()
    work = Workload(given.workload)
    recipe, model = work.recipe, work.model()
    dtype = model.dtype
    sampler = loop.run_until_complete(work.vllm(is_fixed=False)) if given.sampler == "vllm" else work.model()
    by_id = {each.id: each for each in work.splits["train"]}
    ids = random.Random(given.seed).sample(list(by_id), len(by_id))  # `roll_out` writes the real prompts.
    paths = PATHS * recipe.flow.groups_per_step
    micro_batch = max(size for size in range(1, given.micro_batch + 1) if paths % size == 0)
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            scratch,
            use_cpu=device() == "cpu",
            bf16=dtype == torch.bfloat16,  # Over fp32 master weights, as ours.
            gradient_checkpointing=False,
            beta=0.0,
            num_generations=PATHS,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=paths // micro_batch,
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
            train_dataset=Dataset.from_dict({"prompt": ids}),
            processing_class=work.tokenizer.pretrained,
            rollout_func=roll_out,
            callbacks=[clock],
        ).train()
    if given.sampler == "vllm":
        sampler.close()
    given.out.write_text(json.dumps({name: value for name, value in vars(clock).items() if name[0] != "_"}))
