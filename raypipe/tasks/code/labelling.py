"""Collects programs for the reward model to learn from, and labels them by running them."""

from collections.abc import Iterable

from raypipe.agent import Agent
from raypipe.problem import Problem
from raypipe.services.reward_model.fitting import Labelled
from raypipe.tasks.code.env import CodeEnv
from raypipe.tasks.code.replies import reference_of
from raypipe.tasks.code.rewards import quality
from raypipe.util.concurrency import together


async def label_programs(agent: Agent, problem: Problem, seeds: Iterable[int]) -> list[Labelled]:
    """Label a problem's reference, its buggy program, and the agent's distinct samples, one for each seed."""
    env = agent.env
    assert isinstance(env, CodeEnv)
    root = await env.root(problem)
    trials = [node.info for (node,) in await together(agent.finish(problem, [root], seed) for seed in seeds)]
    for given in filter(None, (reference_of(problem.spec), problem.spec.buggy)):
        trials.append(await env.try_out(problem.spec, given))
    # Drop programs that do not parse: the reward model never scores them, and easy zeros would flatter it.
    distinct = {trial["code"]: quality(trial) for trial in trials if trial["well_formed"]}
    return [Labelled(problem.question, code, value) for code, value in distinct.items()]
