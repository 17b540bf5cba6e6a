"""A stand-in judge: an OpenAI-compatible server on loopback, which records requests and fails on demand."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, **choice):
    """Return the body of a chat completion. `content` is the model's text, or an object to write as JSON."""
    text = json.dumps(content) if isinstance(content, dict) else content
    choices = [{"message": {"role": "assistant", "content": text}, **choice}]
    return json.dumps(
        {"choices": choices, "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
    ).encode()


def fail_wrong_answers(request):
    passed = "WRONG" not in request["messages"][-1]["content"]
    return 200, {}, completion({"reason": "It is right." if passed else "It is wrong.", "pass": passed})


class StandInJudge:
    """`reply` maps a request's JSON to a status, headers and a body. A body may be an iterator of chunks."""

    def __init__(self):
        self.requests, self.headers, self.paths = [], [], []
        self.reply = fail_wrong_answers
        self.closing = threading.Event()
        """A `reply` that should hang waits for this."""
        judge = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                judge.requests.append(request)
                judge.headers.append(self.headers)
                judge.paths.append(self.path)
                status, headers, body = judge.reply(request)
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    for chunk in [body] if isinstance(body, bytes) else body:
                        self.wfile.write(chunk)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def settings(self, **changes):
        """Return an item for the `judges` setting."""
        return {"name": "resolved", "question": "Is it right?", "url": self.url, "model": "small"} | changes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()
