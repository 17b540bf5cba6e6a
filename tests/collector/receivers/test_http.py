import gzip
import json
import socket

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from prometheus_client import REGISTRY

from fleetlens_collector.record import Signal
from testkit.traces import Trace
from tests.support.encodings import COMPRESSORS, otlp_json
from tests.support.requests import logs_request, rich_request, spans_in

REQUEST = rich_request()
BODY = REQUEST.SerializeToString()
JSON = "application/json"


def test_a_request_is_on_disk_when_it_is_acknowledged(receivers):
    reply = receivers.post(BODY)
    assert (reply.status_code, reply.content) == (200, b"")
    assert reply.headers["content-type"] == "application/x-protobuf"
    assert [(record.payload, record.items) for record in receivers.spooled()] == [(BODY, 3)]


def test_json_is_answered_in_json(receivers):
    reply = receivers.post(json.dumps(otlp_json(REQUEST)), content_type="Application/JSON; charset=utf-8")
    assert (reply.status_code, reply.json(), reply.headers["content-type"]) == (200, {}, JSON)
    assert spans_in(receivers.spooled()[0].payload) == spans_in(REQUEST)


def test_every_compression_is_read_in_small_large_and_chunked_bodies(receivers):
    large = Trace().llm(text="x" * 600_000).request().SerializeToString()
    for encoding, compress in COMPRESSORS.items():
        for body in (compress(BODY), iter([compress(large)[:9], compress(large)[9:]])):
            assert receivers.post(body, content_encoding=encoding).status_code == 200
    assert [record.payload for record in receivers.spooled()] == [BODY, large] * len(COMPRESSORS)


def test_logs_are_accepted_and_empty_requests_are_not_spooled(receivers):
    assert receivers.post(logs_request(Trace(), "event").SerializeToString(), "logs").status_code == 200
    assert receivers.post(b"").status_code == 200
    assert [record.signal for record in receivers.spooled()] == [Signal.LOGS]


def test_a_bad_span_is_reported_as_a_partial_success(receivers):
    request = Trace().llm(span_id="00" * 8).llm().request()
    reply = ExportTraceServiceResponse.FromString(receivers.post(request.SerializeToString()).content)
    assert reply.partial_success.rejected_spans == 1
    reply = receivers.post(json.dumps(otlp_json(request)), content_type=JSON)
    assert reply.json()["partialSuccess"]["rejectedSpans"] == "1"
    assert [record.items for record in receivers.spooled()] == [1, 1]


def test_each_refusal_has_its_status_and_names_the_cause(open_receivers):
    receivers = open_receivers(limits={"request_bytes": 10_000, "request_spans": 5})
    for reply, status, cause in [
        (receivers.post(BODY[:-2]), 400, "cut short"),
        (receivers.post(BODY, content_encoding="gzip"), 400, "gzip"),
        (receivers.post(BODY, "spans"), 404, "/v1/traces"),
        (receivers.http.get("/v1/traces"), 405, "POST"),
        (receivers.post(BODY * 3000), 413, "limits.request_bytes"),
        (receivers.post(BODY * 2), 413, "limits.request_spans"),
        (receivers.post(iter([BODY] * 20)), 413, "limits.request_bytes"),
        (receivers.post(gzip.compress(BODY * 20), content_encoding="gzip"), 413, "limits.request_bytes"),
        (receivers.post(BODY, content_type="text/plain"), 415, JSON),
        (receivers.post(BODY, content_encoding="br"), 415, "zstd"),
    ]:
        assert reply.status_code == status
        assert cause in Status.FromString(reply.content).message
    assert "line 1" in receivers.post("{", content_type=JSON).json()["message"]
    assert receivers.spooled() == []


def test_a_full_spool_asks_for_a_retry_and_every_span_is_accounted_for(open_receivers):
    def counts():
        stages = ("received", "spooled", "refused")
        return [REGISTRY.get_sample_value("fleetlens_spans_total", {"stage": stage}) for stage in stages]

    receivers = open_receivers(spool={"max_bytes": len(BODY) + 100})
    before = counts()
    assert receivers.post(BODY).status_code == 200
    reply = receivers.post(BODY)
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [6, 3, 3]
    assert receivers.post(BODY * 2).status_code == 413


def half_sent(receivers, size):
    connection = socket.create_connection(("127.0.0.1", receivers.collector.http_port), timeout=30)
    head = "POST /v1/traces HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/x-protobuf\r\n"
    connection.sendall(f"{head}content-length: {size + 1}\r\n\r\n".encode() + bytes(size))
    return connection


def test_bytes_in_flight_are_bounded_and_given_back_when_a_sender_leaves(open_receivers):
    receivers = open_receivers(limits={"request_bytes": 10_000, "in_flight_bytes": 10_000})
    with half_sent(receivers, 9_900):
        assert any(receivers.post(BODY).status_code == 503 for _ in range(1000))
    assert any(receivers.post(BODY).status_code == 200 for _ in range(1000))


def test_a_sender_that_stalls_is_told_to_retry(open_receivers):
    receivers = open_receivers(limits={"body_timeout": "10ms"})
    with half_sent(receivers, 10) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 503")


@pytest.mark.parametrize("error", [KeyError, MemoryError])
def test_an_internal_error_asks_the_sender_to_retry(receivers, monkeypatch, error):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("fleetlens_collector.receivers.intake.parse_request", fail)
    assert receivers.post(BODY).status_code == 503


def test_metrics_are_accepted_and_discarded(open_receivers):
    receivers = open_receivers()
    assert receivers.post(BODY, "metrics").status_code == 200
    assert receivers.spooled() == []
