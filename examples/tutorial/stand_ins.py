"""Stands in for the two outside services of the tutorial: a model's API, and a pager."""

import json
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


def complete(request: dict[str, Any]) -> dict[str, Any]:
    """Answer like a model with a flaw: if an order is not found, it looks the same order up again."""
    question, last = request["messages"][0], request["messages"][-1]
    if last["role"] == "tool" and last["content"] != "No such order.":
        message, finish_reason = {"content": last["content"]}, "stop"
    elif order := re.search(r"[A-Z]-\d+", question["content"]):
        function = {"name": "look_up_order", "arguments": json.dumps({"order": order.group()})}
        call = {"id": uuid.uuid4().hex, "type": "function", "function": function}
        message, finish_reason = {"tool_calls": [call]}, "tool_calls"
    else:
        message, finish_reason = {"content": "What is your order number?"}, "stop"
    prompt_tokens = len(json.dumps(request)) // 4
    return {
        "id": uuid.uuid4().hex,
        "model": request["model"],
        "choices": [
            {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": 20,
            "total_tokens": prompt_tokens + 20,
        },
    }


def record_alert(event: dict[str, Any]) -> dict[str, Any]:
    with open("alerts.log", "a", encoding="utf-8") as log:
        print(f"{event['type']}: {event['data']['title']}\n{event['data']['url']}", file=log)
    return {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(record_alert(request) if self.path == "/alerts" else complete(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Keep the terminal quiet."""


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", 9000), Handler).serve_forever()
