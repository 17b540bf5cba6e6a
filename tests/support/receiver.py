"""A real HTTP server on loopback that records what it is sent and answers from a script."""

import json
import threading
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = 0
"""In place of a status: never answer."""


@dataclass
class Received:
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    """`script` holds the next replies, each a status or `(status, headers)`. After them comes `status`."""

    def __init__(self, *script, status=200):
        self.script, self.status, self.requests = deque(script), status, []
        self._closing = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                receiver._answer(self)

            def do_GET(self):
                receiver._answer(self)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def accepted(self):
        return [request for request in self.requests if 200 <= request.status < 300]

    def _answer(self, handler):
        body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        reply = self.script.popleft() if self.script else self.status
        status, headers = reply if isinstance(reply, tuple) else (reply, {})
        sent = {name.lower(): value for name, value in handler.headers.items()}
        self.requests.append(Received(handler.path, sent, body, status))
        if status == HANG:
            self._closing.wait()
            return
        handler.send_response(status)
        for name, value in {"content-length": "0", **headers}.items():
            handler.send_header(name, value)
        handler.end_headers()
