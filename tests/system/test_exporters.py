"""OpenTelemetry's own Java and Node exporters, sending to `serve`."""

import pytest

from testkit.server import Server, eventually
from tests.support.exporters import send_from_java, send_from_node

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]  # the first tests install the exporters

RUNS = 6  # a quarter of a second apart, so each exporter outlives its first connection


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("exporters"), {"limits": {"connection_age": "1s"}}) as server:
        yield server


def endpoint(server, protocol):
    return server.grpc_url if protocol == "grpc" else f"{server.http_url}/v1/traces"


def assert_stored(server, trace_ids):
    assert len(set(trace_ids)) == RUNS
    for trace_id in trace_ids:
        spans = eventually(lambda at=trace_id: server.api.get(f"/api/v1/traces/{at}").json().get("spans"))
        agent, chat = sorted(spans, key=lambda span: span["name"])
        assert chat["parent_span_id"] == agent["span_id"]
        assert chat["attributes"]["gen_ai.usage.input_tokens"] == 25
        assert chat["attributes"]["note"] == "é" * 50_000
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("sender", "protocol", "compression"),
    [
        ("jdk", "http", "none"),
        ("jdk", "http", "gzip"),
        ("okhttp", "http", "none"),
        ("okhttp", "grpc", "gzip"),
    ],
)
def test_what_the_java_exporter_reports_as_sent_is_stored(server, sender, protocol, compression):
    assert_stored(server, send_from_java(sender, protocol, endpoint(server, protocol), compression, RUNS))


@pytest.mark.parametrize(("protocol", "compression"), [("http", "none"), ("proto", "gzip"), ("grpc", "none")])
def test_what_a_node_exporter_reports_as_sent_is_stored(server, protocol, compression):
    assert_stored(server, send_from_node(protocol, endpoint(server, protocol), compression, RUNS))
