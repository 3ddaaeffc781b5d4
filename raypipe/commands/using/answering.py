"""Answers questions with an agent whose engine and tools run in this process."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

from raypipe.agent import Agent
from raypipe.commands.using.loading import Chosen
from raypipe.commands.using.questions import check_question
from raypipe.config.recipe import Recipe
from raypipe.launch.trained import checkpoint_probe
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.engine import Engine
from raypipe.protocols.environment import close_env
from raypipe.services.base import Calls, running, tools_of
from raypipe.store.checkpoints import Checkpoint
from raypipe.tasks.episodes import response_to
from raypipe.tasks.families import make_task
from raypipe.tree import Node
from raypipe.util.errors import InputError, UnfitProblem


@dataclass(frozen=True)
class Answer:
    """The agent's answer to a question, with the steps that led to it and their token counts."""

    answer: str | None  # None if the agent gave none.
    steps: list[
        dict[str, Any]
    ]  # each with what it `wrote`, what it was then `given`, and any `query` or `calls`
    read_tokens: int
    written_tokens: int
    reward: float | None = None  # the sum of what a stateful environment gave


class Answerer:
    """Answers users' questions, with an engine and tools that are already started."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, engine: Engine, tools: Calls) -> None:
        self._task, self._tokenizer, self._engine = make_task(recipe), tokenizer, engine
        self._env = self._task.make_env(tokenizer, tools)

    @classmethod
    async def start(cls, chosen: Chosen, stack: AsyncExitStack) -> Self:
        """Start the tools and the engine, which `stack` will close.

        The recipe's device must already be resolved from `auto`.
        """
        recipe, tokenizer = chosen.recipe, Tokenizer.of(chosen.recipe.model)
        tools = await stack.enter_async_context(running(tools_of(make_task(recipe).services(trains=False))))
        answerer = cls(recipe, tokenizer, await start_chosen_engine(chosen, tokenizer, stack), tools)
        stack.push_async_callback(close_env, answerer._env)
        return answerer

    async def answer(
        self, question: str, temperature: float = 0.0, seed: int = 0, earlier: Sequence[dict[str, str]] = ()
    ) -> Answer:
        """Answer a question, which follows the `earlier` messages of a conversation.

        Raise InputError if the agent cannot take it, and Outage if a tool fails.
        """
        problem = self._task.problem_of(check_question(question))
        if earlier:
            if instructions := getattr(self._task.recipe.env, "instructions", None):
                turns = [message for message in earlier if message["role"] != "system"]
                earlier = [{"role": "system", "content": instructions}, *turns]
            problem = replace(problem, prompt=(*earlier, {"role": "user", "content": problem.question}))
        try:
            async with Agent(self._engine, self._env, temperature).on(problem, seed) as agent:
                paths = await self._task.solve(agent, problem, seed)
        except UnfitProblem as error:
            raise InputError(f"This question cannot be put to the agent: {error}.") from None
        steps = [self._step(node, path[0]) for path in paths for node in path[1:]]
        written = sum(len(node.action_ids) for path in paths for node in path)
        read = sum(len(node.observation_ids) for path in paths for node in path)
        answer, reward = self._task.outcome_of(paths[-1])
        return Answer(answer, steps, read, written, reward)

    def _step(self, node: Node, root: Node) -> dict[str, Any]:
        return {
            "wrote": self._tokenizer.decode_action(node.action_ids),
            "given": self._task.feedback(node) or response_to(node, root, self._tokenizer),
            "query": node.info.get("query"),
            "calls": node.info.get("calls", []) if self._task.takes_conversations else [],
            "ended": node.finish_reason,
        }


async def start_chosen_engine(chosen: Chosen, tokenizer: Tokenizer, stack: AsyncExitStack) -> Engine:
    """Start an engine with the chosen weights, which `stack` will close."""
    # Imported here, so that a server's HTTP front end does not wait for torch.
    from raypipe.engines.choice import start_engine

    recipe, checkpoint, context = chosen.recipe, chosen.checkpoint, chosen.recipe.env.max_context_tokens
    probe = checkpoint_probe(recipe, checkpoint) if checkpoint else None
    engine = start_engine(recipe.model, tokenizer, recipe.generator, context, is_fixed=checkpoint is None)
    stack.callback(engine.close)
    if checkpoint:
        await engine.update_weights(checkpoint.step, _buckets(checkpoint), probe)
    return engine


async def _buckets(checkpoint: Checkpoint) -> AsyncIterator[dict[str, Any]]:
    from raypipe.models.buckets import in_buckets

    for bucket in in_buckets(checkpoint.weights()):
        yield bucket
