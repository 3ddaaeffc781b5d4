"""Collects programs for the reward model to learn from, and labels them by running them."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raypipe.agent import Agent
from raypipe.concurrency import together
from raypipe.config.method import CodeEnvConfig
from raypipe.config.recipe import Recipe
from raypipe.data.problem import Problem
from raypipe.engines.choice import start_engine
from raypipe.envs.code import CodeEnv
from raypipe.errors import UnfitProblem
from raypipe.grading.grader import Grader
from raypipe.rewards.code import quality
from raypipe.sandbox.choice import start_sandbox
from raypipe.seeds import derive_seed
from raypipe.text import Codec


@dataclass(frozen=True)
class Labelled:
    question: str
    code: str
    quality: float


async def collect(
    recipe: Recipe, problems: Sequence[Problem], samples: int, advance: Callable[[], None]
) -> list[Labelled]:
    """Each problem's reference, its buggy program, and the recipe's model's distinct samples."""
    assert isinstance(recipe.env, CodeEnvConfig)
    codec, sandbox = Codec(recipe.model.name), start_sandbox(recipe.sandbox)
    engine = start_engine(recipe.model, codec, recipe.generator, recipe.env.max_context_tokens, is_fixed=True)
    env = CodeEnv(recipe.env, codec, Grader(sandbox, recipe.tools.attempts).grade)
    agent, places = (
        Agent(engine, env, recipe.generator.temperature),
        asyncio.Semaphore(recipe.generator.max_groups),
    )

    async def label(problem: Problem) -> list[Labelled]:
        async with places:
            try:
                root = await env.root(problem)
                seeds = (derive_seed(recipe.run.seed, problem.id, number) for number in range(samples))
                trials = [
                    node.info
                    for (node,) in await together(agent.finish(problem, [root], seed) for seed in seeds)
                ]
                for given in filter(None, (problem.task.reference, problem.task.buggy)):
                    trials.append(await env.try_out(problem.task, given))
            except UnfitProblem:
                return []
            finally:
                advance()
        # The model is never asked about what does not parse, and such easy zeros would flatter it.
        distinct = {trial["code"]: quality(trial) for trial in trials if trial["well_formed"]}
        return [Labelled(problem.question, code, value) for code, value in distinct.items()]

    try:
        return [each for labelled in await together(map(label, problems)) for each in labelled]
    finally:
        engine.close()
        await sandbox.close()
