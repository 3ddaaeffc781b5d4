"""The problems of a stateful environment: rows of any shape, or bare seeds."""

import json
import re

from raypipe.config.data import MAX_SEEDS, SeedsConfig
from raypipe.problem import Problem
from raypipe.util.errors import InputError


class _SeedProblem(Problem):
    """A problem that the environment makes from a seed, which is its `id`."""


def seed_splits(config: SeedsConfig) -> dict[str, list[Problem]]:
    """Return a problem for each seed. Every split has a range of seeds to itself."""
    return {
        split: [
            _SeedProblem("seeds", str(seed), f"seed {seed}", ())
            for seed in range(place * MAX_SEEDS, place * MAX_SEEDS + getattr(config, split))
        ]
        for place, split in enumerate(("test", "validation", "train"))
    }


def asked_problem(question: str, has_rows: bool) -> Problem:
    """Return the problem that a user's words stand for: a seed, a row in JSON, or a row's question."""
    if not has_rows:
        if not (re.fullmatch("[0-9]{1,10}", question) and int(question) < 2**31):
            raise InputError(
                "This environment makes its problem from a seed, so ask with a number such as 7."
            )
        return _SeedProblem("seeds", question, f"seed {question}", ())
    try:
        row = json.loads(question) if question.startswith("{") else {"question": question}
    except (ValueError, RecursionError) as error:
        raise InputError(f"A question that starts with {{ must be a row in JSON: {error}.") from None
    return Problem("asked", "0", str(row.get("question", question)), (), row=row)


def seed_of(problem: Problem, group_seed: int) -> int:
    """Return the seed that a problem's episodes start from. It fits in the 31 bits that any library takes."""
    return int(problem.id) if isinstance(problem, _SeedProblem) else group_seed % 2**31
