"""Put one question to an agent: `raypipe ask`, or `python -m jobs.ask`."""

import asyncio
import json
import sys
import textwrap
from contextlib import AsyncExitStack, redirect_stdout
from typing import TYPE_CHECKING, Any

from jobs.command import (
    AgentRecipe,
    AsJson,
    Corpus,
    Model,
    Overrides,
    exit_status,
    new_app,
    print_result,
    printable,
    say,
)
from raypipe.util.errors import EngineFailure, Outage, RunError

if TYPE_CHECKING:
    from raypipe.commands.using.answering import Answer
    from raypipe.commands.using.loading import Chosen

app = new_app()


@app.command()
def ask(
    model: Model,
    question: str,
    overrides: Overrides = None,
    corpus: Corpus = None,
    recipe: AgentRecipe = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent once, with no Ray, and show its steps and its answer."""
    with exit_status():
        from actors.runtime.cluster import prepare_environment
        from raypipe.commands.using.loading import IN_THIS_PROCESS, choose_agent
        from raypipe.commands.using.questions import check_question

        check_question(question)
        prepare_environment()
        # For one question, vLLM's start would take longer than it saves.
        chosen = choose_agent(model, recipe, corpus, [IN_THIS_PROCESS, *(overrides or [])])
        for warning in chosen.warnings():
            say(f"Warning: {warning}")
        with redirect_stdout(sys.stderr):
            answer = asyncio.run(_answer(chosen, question))
        print_result(vars(answer), printable(_format_answer(answer)), as_json)


async def _answer(chosen: "Chosen", question: str) -> "Answer":
    from raypipe.commands.using.answering import Answerer

    async with AsyncExitStack() as stack:
        answerer = await Answerer.start(chosen.on_this_machine(), stack)
        try:
            return await answerer.answer(question)
        except (Outage, EngineFailure) as error:
            raise RunError(f"There is no answer, because {error}.") from None


def _format_answer(result: "Answer") -> str:
    lines, ended = [], result.steps[-1]["ended"].replace("_", " ")
    for step in result.steps:
        results = [("error" if call["is_error"] else "tool", _format_call(call)) for call in step["calls"]]
        given = ("tool" if result.reward is None else "env", step["given"])
        for label, text in [("agent", step["wrote"]), *(results or [given])]:
            if text.strip():
                lines.append(f"{label:<7}{textwrap.indent(text.strip(), ' ' * 7).lstrip()}")
    if result.reward is not None:
        return "\n".join(
            [
                *lines,
                "",
                f"Reward: {result.reward:g}" + (f", at the {ended}" if ended.endswith("limit") else ""),
            ]
        )
    if result.answer is None:
        return "\n".join([*lines, "", f"It gave no answer ({ended})."])
    return "\n".join([*lines, "", "Answer:" + ("\n" if "\n" in result.answer else " ") + result.answer])


def _format_call(call: dict[str, Any]) -> str:
    return f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)}) -> {call['result']}"


if __name__ == "__main__":
    app()
