"""Runs a registered agent for `mlflow.pyfunc`. Registered models name this module, so it must not move."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Mapping
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from raypipe.commands.using.answering import Answerer
from raypipe.commands.using.loading import IN_THIS_PROCESS, Chosen, choose_agent

T = TypeVar("T")


class RegisteredAgent:
    """An agent whose engine and tools stay up until it is garbage collected.

    They have an event loop of their own, since the caller may be inside another, as a notebook is.
    """

    def __init__(self, chosen: Chosen) -> None:
        self._loop, stack = asyncio.new_event_loop(), AsyncExitStack()
        thread = threading.Thread(target=_run_until_stopped, args=(self._loop, stack), daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._loop, thread)
        self._answerer = self._wait(Answerer.start(chosen.on_this_machine(), stack))

    def predict(self, model_input: Any) -> list[str]:
        """Return the answer to each question in a data frame's one column, or "" where there is none."""
        answers = (self._wait(self._answerer.answer(question)) for question in model_input.iloc[:, 0])
        return [each.answer or "" for each in answers]

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _run_until_stopped(loop: asyncio.AbstractEventLoop, stack: AsyncExitStack) -> None:
    loop.run_forever()
    loop.run_until_complete(stack.aclose())
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():  # The collector can run in any thread.
        thread.join(30)


def _load_pyfunc(path: str, model_config: Mapping[str, Any]) -> RegisteredAgent:
    """Load the export in `path`, as `raypipe ask` would. MLflow calls this, by this name."""
    overrides = [IN_THIS_PROCESS, *model_config["overrides"]]
    return RegisteredAgent(choose_agent(path, model_config["recipe"], model_config["corpus"], overrides))
