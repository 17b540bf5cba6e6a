import random
import socket
from contextlib import suppress

import grpc
import httpx
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from h2.connection import H2Connection
from h2.events import ResponseReceived, StreamEnded, TrailersReceived
from h2.settings import SettingCodes
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fleetlens_collector.record import Signal
from testkit.traces import Trace
from tests.support.encodings import COMPRESSORS, mutate
from tests.support.requests import logs_request, rich_request

BODY = rich_request().SerializeToString()


def framed(message, compressed=False):
    return bytes([compressed]) + len(message).to_bytes(4) + message


class RawCall:
    """A gRPC call built with h2, for requests that grpcio's client cannot send."""

    def __init__(self, encoding="identity", window=None):
        self.h2 = H2Connection()
        self.h2.initiate_connection()
        if window is not None:
            self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":authority": "localhost",
            ":path": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            "content-type": "application/grpc",
            "grpc-encoding": encoding,
        }
        self.h2.send_headers(1, list(headers.items()))

    def status(self, receivers, *pieces, end=True):
        for piece in pieces:
            self.h2.send_data(1, piece)
        if end:
            self.h2.end_stream(1)
        headers = {}
        with connect(receivers) as connection:
            while True:
                connection.sendall(self.h2.data_to_send())
                data = connection.recv(65536)
                assert data
                for event in self.h2.receive_data(data):
                    if isinstance(event, ResponseReceived | TrailersReceived):
                        headers.update(event.headers)
                        if not self.h2.streams[1].closed and not event.stream_ended:
                            self.h2.increment_flow_control_window(100, 1)
                    elif isinstance(event, StreamEnded):
                        return int(headers[b"grpc-status"])


def connect(receivers):
    return socket.create_connection(("127.0.0.1", receivers.collector.grpc_port), timeout=30)


@pytest.mark.parametrize("compression", grpc.Compression)
def test_a_call_is_on_disk_when_it_is_acknowledged(receivers, compression):
    assert receivers.method()(BODY, compression=compression) == b""
    assert [record.payload for record in receivers.spooled()] == [BODY]


@pytest.mark.parametrize(("encoding", "form"), [("zstd", "zstd"), ("snappy", "x-snappy-framed")])
def test_the_compressions_of_the_go_exporter_are_read(receivers, encoding, form):
    assert RawCall(encoding).status(receivers, framed(COMPRESSORS[form](BODY), compressed=True)) == 0
    assert RawCall(encoding).status(receivers, framed(BODY)) == 0
    assert [record.payload for record in receivers.spooled()] == [BODY, BODY]


def test_many_calls_share_a_connection_beside_one_larger_than_its_window(receivers):
    large = Trace().llm(text="x" * 10_000_000).request().SerializeToString()
    export = receivers.method()
    calls = [export.future(body, timeout=120) for body in [large, *[BODY] * 120]]
    assert {call.result() for call in calls} == {b""}
    assert sorted(record.items for record in receivers.spooled()) == [1, *[3] * 120]


def test_logs_and_partial_successes_are_answered(receivers):
    assert receivers.method("logs")(logs_request(Trace(), "event").SerializeToString()) == b""
    reply = receivers.method()(Trace().llm(span_id="00" * 8).llm().request().SerializeToString())
    assert ExportTraceServiceResponse.FromString(reply).partial_success.rejected_spans == 1
    assert [record.signal for record in receivers.spooled()] == [Signal.LOGS, Signal.TRACES]


def test_each_final_refusal_has_its_code_and_no_retry_hint(open_receivers):
    receivers = open_receivers(limits={"request_bytes": 10_000})
    for error, code, cause in [
        (receivers.refusal(BODY[:-2]), "INVALID_ARGUMENT", "cut short"),
        (receivers.refusal(BODY * 20_000), "RESOURCE_EXHAUSTED", "limits.request_bytes"),
        (receivers.refusal(BODY * 20, compression=grpc.Compression.Gzip), "RESOURCE_EXHAUSTED", "10,000"),
    ]:
        assert error.code().name == code
        assert cause in error.details()
        assert not [key for key, _ in error.trailing_metadata() if key.endswith("-bin")]
    assert receivers.spooled() == []


def test_overload_gives_the_retry_hint_in_both_forms(open_receivers):
    receivers = open_receivers(spool={"max_bytes": len(BODY) + 100})
    receivers.method()(BODY)
    error = receivers.refusal(BODY)
    assert error.code() is grpc.StatusCode.UNAVAILABLE
    trailers = dict(error.trailing_metadata())
    in_details = RetryInfo()
    assert Status.FromString(trailers["grpc-status-details-bin"]).details[0].Unpack(in_details)
    assert in_details == RetryInfo.FromString(trailers["google.rpc.retryinfo-bin"])
    assert in_details.retry_delay.seconds == 1


def test_a_call_must_hold_one_whole_message_however_it_is_cut_up(receivers):
    message = framed(BODY)
    assert RawCall().status(receivers, message[:2], message[2:4], message[4:]) == 0
    for data in (b"", message[:3], message[:-1], message * 2):
        assert RawCall().status(receivers, data) == 3
    assert RawCall("br").status(receivers, message) == 12
    assert len(receivers.spooled()) == 1


def test_a_reply_waits_for_the_senders_window(receivers):
    assert RawCall(window=0).status(receivers, framed(BODY)) == 0


def test_http_on_the_grpc_port_is_pointed_to_the_other(receivers):
    reply = httpx.get(f"http://{receivers.target}/v1/traces", trust_env=False, verify=False)
    assert (reply.status_code, "4318" in reply.text) == (400, True)


def test_mutated_connections_crash_nothing_and_leak_no_bytes_in_flight(open_receivers, caplog):
    receivers = open_receivers(limits={"request_bytes": 2 * len(BODY), "in_flight_bytes": 2 * len(BODY)})
    rng, call = random.Random(5), RawCall()
    call.h2.send_data(1, framed(BODY), end_stream=True)
    clean = call.h2.data_to_send()
    for _ in range(150):
        with connect(receivers) as connection, suppress(ConnectionError):
            cut = rng.choice([250, len(clean)])  # half of the mutations fall among the headers
            connection.sendall(mutate(rng, clean[:cut]) + clean[cut:])
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(65536):
                pass
    assert any(RawCall().status(receivers, framed(BODY * 2)) == 0 for _ in range(1000))
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


def test_metrics_are_accepted_and_discarded(open_receivers):
    receivers = open_receivers()
    assert receivers.method("metrics")(BODY) == b""
    assert receivers.spooled() == []
