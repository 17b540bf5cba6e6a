import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from fleetlens.commands import send_client
from testkit.traces import Trace
from tests.support.requests import logs_request, spans_in

PROTOBUF = {"Content-Type": "application/x-protobuf"}
ACCEPTED = 200, PROTOBUF, b""


def refusal(status, message, **headers):
    return status, PROTOBUF | headers, Status(message=message).SerializeToString()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        status, headers, reply = self.server.replies.pop(0) if self.server.replies else ACCEPTED
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """Gives its `replies` in turn, and then accepts. It records `requests`, and the client's `waits`."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies, server.waits = [], [], []
        monkeypatch.setattr(
            send_client, "OtlpClient", partial(send_client.OtlpClient, sleep=server.waits.append)
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def send(server, run_command, tmp_path):
    def run(*requests, **environment):
        for number, request in enumerate(requests or [Trace().llm().root().request()]):
            (tmp_path / f"{number}.pb").write_bytes(request.SerializeToString())
        return run_command("send", tmp_path, "--url", f"http://127.0.0.1:{server.server_port}", **environment)

    return run


def test_spans_and_logs_are_sent_with_the_token_and_a_mark(send, server):
    trace = Trace().llm().root()
    done = send(trace.request(), logs_request(trace, "first"), FLEETLENS_TOKEN="secret")
    assert done.returncode == 0
    assert "spans 2, log records 1" in done.stdout
    assert [request[:2] for request in server.requests] == [
        ("/v1/traces", "Bearer secret"),
        ("/v1/logs", "Bearer secret"),
    ]
    sent = ExportTraceServiceRequest.FromString(server.requests[0][2])
    assert spans_in(sent) == spans_in(trace.request())
    assert sent.resource_spans[0].resource.attributes[-1].key == "fleetlens.source"


def test_a_large_request_is_split_and_loses_nothing(send, server):
    trace = Trace()
    for _ in range(9):
        trace.llm(text="x" * 300_000)
    send(trace.request())
    bodies = [body for *_, body in server.requests]
    assert max(map(len, bodies)) <= 1_000_000
    assert [span for body in bodies for span in spans_in(body)] == spans_in(trace.request())


def test_a_busy_server_is_tried_again_after_the_time_that_it_asks_for(send, server):
    server.replies = [refusal(503, "Full.", **{"Retry-After": "7"}), refusal(503, "Full.")]
    assert send().returncode == 0
    assert server.waits == [7, 2]
    assert len(set(server.requests)) == 1


def test_retries_end_and_say_how_much_was_accepted(send, server):
    server.replies = [ACCEPTED] + [refusal(503, "The spool is full.")] * 100
    done = send(Trace().llm().request(), logs_request(Trace(), "first"))
    assert (done.returncode, sum(server.waits) <= 120) == (2, True)
    assert "The spool is full.\nIt had accepted 1 of 2" in done.stderr


def test_refused_spans_are_counted_and_the_rest_is_still_sent(send, server):
    reply = ExportTraceServiceResponse(partial_success={"rejected_spans": 1, "error_message": "Bad id."})
    server.replies = [(200, PROTOBUF, reply.SerializeToString()), refusal(413, "Too large.")]
    done = send(Trace().llm().root().request(), logs_request(Trace(), "first"))
    assert "spans 1, log records 0" in done.stdout
    assert done.returncode == 2
    assert all(text in done.stderr for text in ("Bad id.", "Too large.", "refused: 2"))


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (refusal(401, "No token."), "No token. FLEETLENS_TOKEN"),
        ((404, {}, b"{}"), "OTLP/HTTP port"),
        ((200, {"Content-Type": "text/html"}, b"<p>Sign in"), "did not take OTLP"),
    ],
)
def test_a_wrong_token_or_port_stops_at_once(send, server, reply, said):
    server.replies = [reply]
    done = send()
    assert (done.returncode, len(server.requests)) == (2, 1)
    assert said in done.stderr


def test_a_broken_file_sends_nothing(send, server, tmp_path):
    (tmp_path / "last.pb").write_bytes(b"garbage")
    assert (send().returncode, server.requests) == (2, [])


def test_an_absent_server_is_reported_without_retries(run_command, closed_port, tmp_path):
    (tmp_path / "a.pb").write_bytes(Trace().llm().request().SerializeToString())
    done = run_command("send", tmp_path, "--url", f"http://127.0.0.1:{closed_port}")
    assert (done.returncode, "Cannot reach a server" in done.stderr) == (2, True)
