"""The questions of a run, by split."""

import random
from collections.abc import Sequence
from pathlib import PurePosixPath

from raypipe.config.recipe import DataConfig
from raypipe.data.files import read_problems
from raypipe.data.problem import Problem
from raypipe.data.world import generate_world


def load_splits(config: DataConfig) -> dict[str, list[Problem]]:
    """Files come before the sample world, which is not used at all once data.train is set."""
    splits = {
        "train": read_questions(config.train),
        "validation": read_questions(config.validation),
        "test": read_questions(config.test),
    }
    if config.world and not config.train:
        world = generate_world(config.world).splits
        return {split: problems or world[split] for split, problems in splits.items()}
    if not splits["validation"]:
        splits["train"], splits["validation"] = _hold_out(splits["train"], config.validation_share)
    return splits


def dataset_names(files: Sequence[str]) -> list[str]:
    stems = [PurePosixPath(file.partition("?")[0]).name.partition(".")[0] for file in files]
    return [stem if stems.count(stem) == 1 else f"{stem}-{place}" for place, stem in enumerate(stems, 1)]


def read_questions(files: Sequence[str]) -> list[Problem]:
    named = zip(files, dataset_names(files), strict=True)
    return [problem for file, name in named for problem in read_problems(file, name)]


def at_most(problems: list[Problem], limit: int | None) -> list[Problem]:
    """A fixed sample, since the first rows of a file are often all of one kind."""
    if limit is None or limit >= len(problems):
        return problems
    return [problems[row] for row in sorted(random.Random(0).sample(range(len(problems)), limit))]


def _hold_out(problems: list[Problem], share: float) -> tuple[list[Problem], list[Problem]]:
    # By question, so that a repeated one stays on one side; and the same for every run.seed.
    questions = sorted({problem.question for problem in problems})
    held = set(random.Random(0).sample(questions, int(share * len(questions))))
    return [p for p in problems if p.question not in held], [p for p in problems if p.question in held]
