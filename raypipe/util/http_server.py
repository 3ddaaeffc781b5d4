"""The parts that raypipe's HTTP servers share: a token, a size limit, cancellation and a socket."""

import asyncio
import hmac
import json
import socket
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypipe.util.concurrency import first_of
from raypipe.util.errors import InputError

MAX_BYTES = 8 << 20
_TOO_LARGE = f"A request may have at most {MAX_BYTES} bytes"


Refuse = Callable[[int, Any], Response]  # Builds an error response from a status and its cause.


def json_response(content: Any, status: int = 200) -> Response:
    """Return a JSON response in ASCII, since text from a client may hold a lone surrogate."""
    return Response(json.dumps(content), status, media_type="application/json")


def _with_detail(status: int, cause: Any) -> Response:
    return json_response({"detail": cause}, status)


def new_api(title: str, key: str, refuse: Refuse = _with_detail) -> FastAPI:
    """Return a FastAPI app that limits request size, and cancels a request whose client has left.

    If `key` is set, it is required as a bearer token.
    """

    def on_http_error(_: object, error: HTTPException) -> Response:
        refusal = refuse(error.status_code, error.detail)
        refusal.headers.update(error.headers or {})
        return refusal

    handlers: dict[Any, Any] = {
        RequestValidationError: lambda _, error: refuse(422, _details(error)),
        HTTPException: on_http_error,
    }
    api = FastAPI(title=title, openapi_url=None, exception_handlers=handlers)
    api.add_middleware(_CancelOnDisconnect)
    api.add_middleware(_Guard, key=key, refuse=refuse)
    return api


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. Call this before slow loading, so that a busy port is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_forever(api: FastAPI, listener: socket.socket) -> None:
    server_of(api).run([listener])


def server_of(api: FastAPI) -> uvicorn.Server:
    """Return a server that stops at SIGINT or SIGTERM."""
    config = uvicorn.Config(api, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=10)
    return uvicorn.Server(config)


class BackgroundServer(uvicorn.Server):
    """Serves on a free loopback port, in the running event loop. It leaves signals and logging alone."""

    def __init__(self, api: FastAPI) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        super().__init__(uvicorn.Config(api, timeout_keep_alive=75, timeout_graceful_shutdown=1, **options))
        listener = listen("127.0.0.1", 0)
        self.address, self._serving = address_of(listener), asyncio.create_task(self.serve([listener]))

    def capture_signals(self) -> Any:
        return nullcontext()

    async def close(self) -> None:
        self.should_exit = True
        await asyncio.wait([self._serving])


def _details(error: RequestValidationError) -> list[dict[str, Any]]:
    """Return FastAPI's validation errors, without echoing long input."""
    return [
        {key: each[key] for key in ("type", "loc", "msg")}
        | ({"input": each["input"]} if isinstance(each["input"], str) and len(each["input"]) < 200 else {})
        for each in error.errors()[:20]
    ]


class _CancelOnDisconnect:
    """ASGI middleware that cancels a request's handler if the client disconnects before the response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_body = asyncio.Event()

        async def receive_body() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                has_body.set()
            return message

        async def until_disconnected() -> None:
            await has_body.wait()  # After the body, the only message left to come is `http.disconnect`.
            await receive()

        await first_of(self._app(scope, receive_body, send), until_disconnected())


class _Guard:
    """ASGI middleware that checks the bearer token and the size of the request."""

    def __init__(self, app: ASGIApp, key: str, refuse: Refuse) -> None:
        self._app, self._key, self._refuse = app, key.encode(), refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_the_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive_within_the_limit, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_authorized = scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)
        if self._key and not is_authorized and scope["path"] != "/health":
            refusal = self._refuse(401, "A bearer token is missing or wrong")
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        if int(headers.get(b"content-length", 0)) > MAX_BYTES:
            return self._refuse(413, _TOO_LARGE)
        return None
