"""A loopback server that answers each request as a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def json_server(reply):
    """`reply` takes the request, and returns a status, headers and a body: bytes, or else JSON."""
    seen = SimpleNamespace(requests=[], url=None, root=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = SimpleNamespace(
                method=self.command,
                path=self.path,
                headers=self.headers,
                key=self.headers["authorization"],
                at=time.monotonic(),
                body=json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "null"),
            )
            seen.requests.append(request)
            status, headers, answer = reply(request)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"content-length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        seen.root = f"http://127.0.0.1:{server.server_port}"
        seen.url = f"{seen.root}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
