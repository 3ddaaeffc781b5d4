"""Host a service: `raypipe serve`, or `python -m jobs.serve`."""

import asyncio
import signal
from functools import partial
from typing import Annotated

import typer

from jobs.command import AgentRecipe, Corpus, Model, Overrides, exit_status, new_app, say
from jobs.index import IndexFolder, open_built

app = new_app()

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")]


@app.callback()
def serve() -> None:
    """Host a service, until Ctrl-C."""


@app.command()
def retriever(
    folder: IndexFolder, overrides: Overrides = None, host: Host = "127.0.0.1", port: Port = 8000
) -> None:
    """Answer Search-R1's and FlashRAG's routes. If RAYPIPE_RETRIEVER_KEY is set, clients must send it."""
    with exit_status():
        from raypipe.config.search import RETRIEVER_KEY
        from raypipe.services.retrieval.server import retriever_api
        from raypipe.util.http import read_key
        from raypipe.util.http_server import address_of, listen, serve_forever

        key, listener = read_key(None, RETRIEVER_KEY, "retriever"), listen(host, port)
        index, config = open_built(folder, overrides, preload=True)
        warning = "" if key else ", with no token"
        say(f"Serving {len(index.passages):,} passages at {address_of(listener)}{warning}")
        serve_forever(retriever_api(index.search_soon, config.top_k, key), listener)


@app.command()
def agent(
    model: Model,
    overrides: Overrides = None,
    corpus: Corpus = None,
    recipe: AgentRecipe = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
) -> None:
    """Answer OpenAI's chat route, from Ray Serve. If RAYPIPE_AGENT_KEY is set, clients must send it."""
    with exit_status():
        from actors.runtime.cluster import connect, is_local, prepare_environment
        from raypipe.commands.using.chat import chat_api
        from raypipe.commands.using.loading import choose_agent
        from raypipe.tasks.families import make_task
        from raypipe.util.http import read_key
        from raypipe.util.http_server import address_of, listen, serve_forever

        prepare_environment()
        key, listener = read_key(None, "RAYPIPE_AGENT_KEY", "agent"), listen(host, port)
        chosen = choose_agent(model, recipe, corpus, overrides or [], is_local())
        for warning in chosen.warnings():
            say(f"Warning: {warning}")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that SIGTERM shuts Ray down.
        say("Starting the agent")
        with connect():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's core replaced the handler.
            from actors.serve.agent import hosted_agent

            with hosted_agent(chosen) as answer:
                name, warning = chosen.recipe.run.name, "" if key else ", with no token"
                say(f"Serving {name} at {address_of(listener)}/v1{warning}")
                api = chat_api(answer, name, key, make_task(chosen.recipe).takes_conversations)
                serve_forever(api, listener)


@app.command()
def model(model: Model, overrides: Overrides = None, host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Answer OpenAI's routes with the model itself. If RAYPIPE_MODEL_KEY is set, clients must send it."""
    with exit_status():
        from actors.runtime.cluster import prepare_environment
        from raypipe.commands.using.loading import choose_model
        from raypipe.commands.using.model_server import serve_model
        from raypipe.util.http import read_key
        from raypipe.util.http_server import address_of, listen

        prepare_environment()
        key, listener = read_key(None, "RAYPIPE_MODEL_KEY", "model"), listen(host, port)
        chosen, warning = choose_model(model, overrides or []), "" if key else ", with no token"
        say("Loading the model")
        ready = partial(say, f"Serving {chosen.recipe.run.name} at {address_of(listener)}/v1{warning}")
        asyncio.run(serve_model(chosen, key, listener, ready))


if __name__ == "__main__":
    app()
