"""What every HTTP service of ours has: an optional token, a limit on size, and a port of its own."""

import hmac
import json
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raypipe.errors import InputError

MOST_BYTES = 8 << 20
_TOO_LARGE = f"A request may have at most {MOST_BYTES} bytes"


def new_api(title: str, key: str) -> FastAPI:
    api = FastAPI(title=title, openapi_url=None, exception_handlers={RequestValidationError: _invalid})
    api.add_middleware(_Guard, key=key)
    return api


def listen(host: str, port: int) -> socket.socket:
    """Before the slow loading, so that a port which is taken is reported at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_forever(api: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(api, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=10)
    uvicorn.Server(config).run([listener])


async def _invalid(_: Request, error: Any) -> Response:
    """FastAPI's own reply, without repeating long input."""
    details = [
        {key: each[key] for key in ("type", "loc", "msg")}
        | ({"input": each["input"]} if isinstance(each["input"], str) and len(each["input"]) < 200 else {})
        for each in error.errors()[:20]
    ]
    return Response(json.dumps({"detail": details}), 422, media_type="application/json")


class _Guard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_the_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MOST_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive_within_the_limit, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_known = scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key)
        if self._key and not is_known and scope["path"] != "/health":
            return JSONResponse(
                {"detail": "A bearer token is missing or wrong"}, 401, {"WWW-Authenticate": "Bearer"}
            )
        if int(headers.get(b"content-length", 0)) > MOST_BYTES:
            return JSONResponse({"detail": _TOO_LARGE}, 413)
        return None
