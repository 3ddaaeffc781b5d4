"""A loopback server that answers each POST of JSON as a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def json_server(reply):
    """`reply` takes the request, and returns a status, headers and a body."""
    seen = SimpleNamespace(requests=[], url=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            request = SimpleNamespace(
                path=self.path, key=self.headers["authorization"], at=time.monotonic(), body=body
            )
            seen.requests.append(request)
            status, headers, answer = reply(request)
            content = json.dumps(answer).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"content-length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield seen
        finally:
            server.shutdown()
