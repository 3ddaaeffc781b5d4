"""The agent loop, shared by training and evaluation."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise

from raypipe.problem import Problem
from raypipe.protocols.engine import Completion, Engine, Request
from raypipe.protocols.environment import Environment, session_of
from raypipe.tree import Node, shared_length, tokens_of
from raypipe.util.errors import EngineFailure, Outage, RunError
from raypipe.util.seeds import derive_seed


@dataclass
class AgentLog:
    """What an agent has sampled so far, in episodes that may not have ended."""

    versions: Counter[int] = field(default_factory=Counter)  # the number of tokens from each version
    nodes: list[Node] = field(default_factory=list)  # for the actions that have been carried out
    # The actions that were sampled in each context, by the context's hash.
    _actions: dict[int, list[list[int]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, request: Request, completion: Completion) -> None:
        self.versions.update(completion.versions)
        self._actions[hash(tuple(request.prompt_ids))].append(completion.ids)

    def distinct_tokens(self) -> int:
        """Count the sampled tokens, but only once where the same token was sampled in the same context."""
        pairs = (pair for actions in self._actions.values() for pair in pairwise(sorted(actions)))
        return self.versions.total() - sum(shared_length(*pair) for pair in pairs)


@dataclass(frozen=True)
class Agent:
    """A policy in an environment: it alternates between sampling an action and carrying it out."""

    engine: Engine
    env: Environment
    temperature: float
    log: AgentLog | None = None
    reward_of: Callable[[list[Node]], Awaitable[float]] | None = None

    @asynccontextmanager
    async def on(self, problem: Problem, seed: int) -> AsyncIterator["Agent"]:
        """Yield the agent for one problem's episodes. `seed` decides the state that they all start from."""
        async with session_of(self.env, problem, seed) as env:
            yield replace(self, env=env)

    async def finish(self, problem: Problem, path: list[Node], seed: int) -> list[Node]:
        """Continue from the end of `path` until the episode is over, and return the new nodes."""
        if hasattr(self.env, "play"):
            return await self.env.play(self, problem, path, seed)
        nodes = list(path)
        while True:
            turn_seed = derive_seed(seed, len(nodes))
            request = Request(
                tokens_of(nodes), self.env.max_action_tokens, self.temperature, turn_seed, self.env.stop
            )
            started_at = time.time()
            completion = await self.sample(request)
            generated_at = time.time()
            outcome = await self.env.step(problem, nodes, completion.ids)
            node = Node(
                action_ids=completion.ids,
                logprobs=completion.logprobs,
                versions=completion.versions,
                observation_ids=outcome.observation_ids,
                finish_reason=outcome.limit or completion.finish_reason,
                info=outcome.info,
                times=(started_at, generated_at, time.time()),
                context_kept=outcome.context_kept,
            )
            nodes.append(node)
            if self.log:
                self.log.nodes.append(node)
            if outcome.done:
                return nodes[len(path) :]

    async def score(self, path: list[Node]) -> float:
        """Return the reward of a finished path, from its root to its last node. Only training has rewards."""
        assert self.reward_of, "This agent is not being trained."
        return await self.reward_of(path)

    async def sample(self, request: Request) -> Completion:
        """Sample one action, and count it in the log."""
        try:
            completion = await self.engine.generate(request)
        except (RunError, Outage):
            raise
        except Exception as error:
            raise EngineFailure(f"{type(error).__name__}: {error}") from error
        if self.log:
            self.log.add(request, completion)
        return completion
