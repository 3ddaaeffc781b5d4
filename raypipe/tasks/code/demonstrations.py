"""Reference solutions as demonstrations, for the warm start."""

import random
from collections.abc import Sequence

from raypipe.problem import Problem
from raypipe.tasks.code.env import CodeEnv
from raypipe.tasks.code.replies import reference_of
from raypipe.tree import Node
from raypipe.util.errors import InputError, UnfitProblem


async def derive_programs(
    env: CodeEnv, problems: Sequence[Problem], count: int, seed: int
) -> list[list[Node]]:
    """Return `count` demonstrations, each a random problem answered with its reference solution."""
    paths = []
    for problem in random.Random(seed).sample(problems, len(problems)):
        program = reference_of(problem.spec)
        if program and len(ids := env.write(program)) <= env.max_action_tokens:
            try:
                paths.append([await env.root(problem), Node(action_ids=ids)])
            except UnfitProblem:
                continue
        if len(paths) == count:
            return paths
    raise InputError(
        f"Only {len(paths)} training problems have a reference solution that fits env.max_action_tokens. "
        "Lower warm_start.demonstrations, or set warm_start=null."
    )
