"""The environment of an existing agent: its workers, and the endpoint that they call."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any

from raypipe.agent import Agent
from raypipe.config.env import AgentEnvConfig
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.tasks.agent.nodes import path_of
from raypipe.tasks.agent.pool import EpisodeFailed, WorkerDied, WorkerPool
from raypipe.tasks.agent.recorder import Exchange, Recorder, wrong_key
from raypipe.tasks.endpoint.api import endpoint_api
from raypipe.tasks.endpoint.calls import Refusal
from raypipe.tasks.endpoint.chat_format import UNSUPPORTED
from raypipe.tasks.endpoint.renderer import Renderer
from raypipe.tasks.user_code.adapters import plain_text
from raypipe.tree import Node, tokens_of
from raypipe.util.errors import UnfitProblem
from raypipe.util.http_server import BackgroundServer
from raypipe.util.secrets import redact

_MAX_WARNINGS = 20


class AgentEnv:
    """Plays an episode by running the user's agent against the endpoint, with that episode's own key."""

    def __init__(self, config: AgentEnvConfig, tokenizer: Tokenizer, is_hosted: bool = False) -> None:
        """`is_hosted` is for a model behind an endpoint, whose silence may be an outage."""
        self.config, self.tokenizer, self._is_hosted = config, tokenizer, is_hosted
        self._renderer, self._pool = Renderer(config, tokenizer), WorkerPool(config)
        self._recorders: dict[str, Recorder] = {}  # by key
        self._server: BackgroundServer | None = None
        self._warned: set[str] = set()
        self.gives_rewards = False  # whether the agent is known to return rewards, and not answers

    async def root(self, problem: Problem) -> Node:
        """Return a root with no prompt yet. The agent writes that, in the first episode from this root."""
        return Node(info={"question": problem.question, "answers": list(problem.answers)})

    async def play(self, agent: Agent, problem: Problem, path: list[Node], seed: int) -> list[Node]:
        (root,) = path
        (played, *nodes), _ = await self.run(agent, problem, seed, path)
        root.observation_ids, root.info = played.observation_ids, played.info
        return nodes

    async def run(
        self, agent: Agent, problem: Problem, seed: int, start: list[Node], record: Sequence[Exchange] = ()
    ) -> tuple[list[Node], list[Exchange]]:
        """Run the agent, replaying `record`, which has the calls of the path `start`. Raise EpisodeFailed.

        Return the whole path that it played, and that path's calls.
        """
        try:
            recorder, result = await self._run_once(agent, problem, seed, record)
        except WorkerDied:  # Something else may have killed it.
            recorder, result = await self._run_once(agent, problem, seed, record)
        exchanges = recorder.exchanges(first_fresh=tokens_of(start))
        if not exchanges and recorder.limit:
            raise UnfitProblem("its first call leaves no room for a reply within env.max_context_tokens")
        if "error" in result and not recorder.limit:
            self.warn(
                result["error"].partition(":")[0], f"an episode of the agent failed.\n{result['trace']}"
            )
            raise EpisodeFailed(f"the agent raised {result['error']}")
        if not exchanges:
            raise EpisodeFailed(
                "the agent never called the model: it must use the base URL and key it is given"
            )
        path = path_of(exchanges, (await self.root(problem)).info)
        path[-1].finish_reason = recorder.limit or path[-1].finish_reason
        if (reward := result.get("reward", self.config.default_reward)) is not None:
            self.gives_rewards = True
        if answer := result.get("answer"):
            path[-1].info["answer"] = plain_text(answer)
        elif reward is not None:
            path[-1].info["reward"] = reward
        return path, exchanges

    def warn(self, topic: str, text: str) -> None:
        """Print a warning, unless this process has printed one on the topic."""
        if topic not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(topic)
            print(redact(f"Warning: {text}"), file=sys.stderr)

    async def close(self) -> None:
        await self._pool.close()
        if self._server:
            await self._server.close()

    async def _run_once(
        self, agent: Agent, problem: Problem, seed: int, record: Sequence[Exchange]
    ) -> tuple[Recorder, dict[str, Any]]:
        self._server = self._server or BackgroundServer(
            endpoint_api(self._recorder, "raypipe", "", self._refused)
        )
        async with self._pool.worker() as worker:
            key = f"sk-{secrets.token_hex(24)}"
            recorder = self._recorders[key] = Recorder(agent, self._renderer, self.config, seed, record)
            try:
                async with recorder.deadline:
                    result = await worker.play(problem, f"{self._server.address}/v1", key)
            except TimeoutError:
                late = f"the agent did not finish within env.timeout_s = {self.config.timeout_s:g} s"
                raise recorder.fault or EpisodeFailed(late) from None
            finally:
                self._recorders.pop(key).close()
        if recorder.fault:
            raise recorder.fault
        if self._is_hosted and recorder.unanswered:  # Its fallback answer is not the model's.
            raise EpisodeFailed("the agent stopped waiting for the endpoint, and went on without its reply")
        return recorder, result

    def _recorder(self, key: str) -> Recorder:
        if key not in self._recorders:
            raise wrong_key()
        return self._recorders[key]

    def _refused(self, refusal: Refusal) -> None:
        if refusal.code == UNSUPPORTED:
            self.warn(str(refusal.param), f"a call of the agent was refused. {refusal}")
