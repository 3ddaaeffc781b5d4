"""Serves a model itself through OpenAI's API, for an agent that runs elsewhere."""

import socket
from collections.abc import Callable
from contextlib import AsyncExitStack

from raypipe.commands.using.answering import start_chosen_engine
from raypipe.commands.using.loading import Chosen
from raypipe.models.tokenizer import Tokenizer
from raypipe.tasks.endpoint.api import endpoint_api
from raypipe.tasks.endpoint.renderer import Renderer
from raypipe.tasks.endpoint.serving import ServedModel
from raypipe.util.http_server import server_of


async def serve_model(
    chosen: Chosen, key: str, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Start an engine in this process, and answer calls until SIGINT or SIGTERM."""
    recipe, tokenizer = chosen.recipe, Tokenizer.of(chosen.recipe.model)
    async with AsyncExitStack() as stack:
        model = ServedModel(
            await start_chosen_engine(chosen, tokenizer, stack), Renderer(recipe.env, tokenizer)
        )
        on_ready()
        await server_of(endpoint_api(lambda _: model, recipe.run.name, key)).serve([listener])
