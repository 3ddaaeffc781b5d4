"""Answers and records the calls of one episode, from the record of an earlier one as far as that goes."""

import asyncio
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from raypipe.agent import Agent
from raypipe.config.env import AgentEnvConfig
from raypipe.protocols.engine import Completion
from raypipe.tasks.endpoint.calls import ChatReply, ChatRequest, Events, Refusal
from raypipe.tasks.endpoint.renderer import TOO_LONG, Prompt, Renderer
from raypipe.util.seeds import derive_seed


@dataclass(frozen=True, eq=False)
class Exchange:
    """One call that was answered: its exact tokens, and the reply that the agent got."""

    prompt: Prompt
    completion: Completion
    reply: ChatReply
    number: int  # unique in its episode
    times: tuple[float, float]  # when sampling began and ended


def wrong_key() -> Refusal:
    return Refusal("This key is not that of a running episode.", "invalid_api_key", status=401)


class Recorder:
    """The `Model` of one episode. Its calls may overlap.

    A call that equals one of `record` gets that one's reply, until the first fresh reply has been given.
    """

    def __init__(
        self, agent: Agent, renderer: Renderer, config: AgentEnvConfig, seed: int, record: Sequence[Exchange]
    ) -> None:
        self._agent, self._renderer, self._config, self._seed = agent, renderer, config, seed
        self._record, self._unserved = record, list(record)
        self._fresh: list[Exchange] = []
        self._numbers = itertools.count(max((each.number for each in record), default=0) + 1)
        self._sampling: set[asyncio.Task[Completion]] = set()
        self._seconds_left, self._is_over = config.timeout_s, False
        self.deadline = asyncio.timeout(config.timeout_s)  # for the caller to enter
        self.limit: str | None = None  # the recipe's limit that refused or cut its last call, if one did
        self.fault: Exception | None = None  # a failure that is ours or the recipe's, and not the agent's
        self.unanswered: list[ChatRequest] = []  # the calls whose sampling began, but gave the agent no reply

    def exchanges(self, first_fresh: Sequence[int] = ()) -> list[Exchange]:
        """Return the calls that were replayed, and then the others in the order in which they were answered.

        Calls that overlap come in no fixed order, so one whose prompt is `first_fresh` leads those others.
        """
        replayed = [each for each in self._record if each not in self._unserved]
        return replayed + sorted(self._fresh, key=lambda each: each.prompt.ids != first_fresh)

    async def __call__(self, asked: ChatRequest, is_streamed: bool) -> Events:
        self.limit = None
        try:
            exchange = await self._answer(asked)
        except Refusal as refusal:
            self.limit = {TOO_LONG: "context_limit", "turn_limit": "turn_limit"}.get(refusal.code or "")
            raise
        except Exception as error:
            self.fault = self.fault or error
            if not (self._is_over or self.deadline.expired()):
                self.deadline.reschedule(0)
            raise Refusal("The model failed, and this episode is over.", status=500) from error
        if exchange.reply.finish_reason == "length" and exchange.prompt.max_tokens != asked.max_tokens:
            self.limit = "length"
        yield exchange.reply

    def close(self) -> None:
        """Refuse the calls that still wait. The agent has finished without them, so they are not trained."""
        self._is_over = True
        for task in self._sampling:
            task.cancel()

    async def _answer(self, asked: ChatRequest) -> Exchange:
        if self._is_over or self.fault:
            raise wrong_key()
        earlier = self.exchanges()
        if len(earlier) + len(self._sampling) >= self._config.max_calls:
            raise Refusal(
                f"An episode may make {self._config.max_calls} calls (env.max_calls).", "turn_limit"
            )
        for recorded in () if self._fresh else self._unserved:
            if recorded.prompt.asked == asked:
                self._unserved.remove(recorded)
                return recorded
        prompt = self._renderer.prompt(asked, [(each.prompt, each.completion.ids) for each in earlier])
        number, started_at = next(self._numbers), time.time()
        request = prompt.request(self._agent.temperature, derive_seed(self._seed, number))
        self.unanswered.append(asked)
        with self._waiting_for(sampling := asyncio.create_task(self._agent.sample(request))):
            await asyncio.wait([sampling])
        if self._is_over:
            raise wrong_key()
        completion, times = sampling.result(), (started_at, time.time())
        self.unanswered = [each for each in self.unanswered if each != asked]  # A client may have retried.
        self._fresh.append(Exchange(prompt, completion, prompt.reply(completion, number), number, times))
        return self._fresh[-1]

    @contextmanager
    def _waiting_for(self, sampling: asyncio.Task[Completion]) -> Iterator[None]:
        """Stop the agent's clock while any call is being sampled, since a busy engine is no fault of its."""
        now = asyncio.get_running_loop().time
        if (when := self.deadline.when()) is not None and not self.deadline.expired():
            self._seconds_left = when - now()
            self.deadline.reschedule(None)
        self._sampling.add(sampling)
        try:
            yield
        finally:
            sampling.cancel()  # Its client may have left.
            self._sampling.remove(sampling)
            if not (self._sampling or self._is_over or self.fault or self.deadline.expired()):
                self.deadline.reschedule(now() + self._seconds_left)
