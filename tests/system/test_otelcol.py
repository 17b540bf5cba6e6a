"""Fleetlens between two ends of a real OpenTelemetry Collector."""

import random
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

from fleetlens_core.tracestate import with_threshold
from testkit.backend import Backend, spans_of
from testkit.otelcol import Otelcol, free_ports
from testkit.server import Server, eventually
from testkit.traces import Trace
from tests.support.otlp import by_span, random_request

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]  # the first test builds the Collector

EXAMPLES = Path(__file__).parents[2] / "examples" / "collector"
QUICK = {"settle": "1s", "idle_timeout": "3s"}
HTTP_COMPRESSIONS = ["none", "gzip", "zlib", "deflate", "zstd", "lz4", "snappy", "x-snappy-framed"]
WAYS = [
    *(("otlp_grpc", {"compression": each}) for each in ("none", "gzip", "snappy", "zstd")),
    *(("otlp_http", {"compression": each, "encoding": "proto"}) for each in HTTP_COMPRESSIONS),
    *(("otlp_http", {"compression": each, "encoding": "json"}) for each in ("none", "gzip")),
]


def post(port, request):
    headers = {"content-type": "application/x-protobuf"}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/traces", request.SerializeToString(), headers)
        assert connection.getresponse().status == 200


def receiver(port, protocol="http"):
    return {"protocols": {protocol: {"endpoint": f"127.0.0.1:{port}"}}}


def exporter(url, **more):
    return {"endpoint": url, "tls": {"insecure": True}, **more}


def collector_of(pipelines):
    """From name: (receiver, exporter type, exporter)."""
    return {
        "receivers": {f"otlp/{name}": each for name, (each, _, _) in pipelines.items()},
        "exporters": {f"{kind}/{name}": each for name, (_, kind, each) in pipelines.items()},
        "service": {
            "pipelines": {
                f"traces/{name}": {"receivers": [f"otlp/{name}"], "exporters": [f"{kind}/{name}"]}
                for name, (_, kind, _) in pipelines.items()
            }
        },
    }


def as_forwarded(requests, way):
    for span in spans_of(*requests):
        span.trace_state = with_threshold(span.trace_state, 0)
    spans = by_span(*requests)
    if way.get("encoding") == "json":  # the Collector writes -0.0 as `-0`, which is read as an integer
        return {ids: text.replace("double_value: -0\n", "double_value: 0\n") for ids, text in spans.items()}
    return spans


def test_what_a_collector_sends_in_any_way_comes_back_to_it_field_for_field(tmp_path):
    back_grpc, back_http, *ports = free_ports(2 + len(WAYS))
    destinations = [
        {"name": "grpc", "endpoint": f"http://127.0.0.1:{back_grpc}"},
        {"name": "http", "endpoint": f"http://127.0.0.1:{back_http}", "protocol": "http"},
    ]
    settings = {
        "sampling": {**QUICK, "rules": [{"name": "all", "action": "keep"}]},
        "forwarding": {"destinations": destinations},
    }
    with Server(tmp_path, settings) as server, Backend("grpc") as by_grpc, Backend("grpc") as by_http:
        urls = {"otlp_grpc": server.grpc_url, "otlp_http": server.http_url}
        pipelines = {
            "-".join([kind, *way.values()]): (receiver(port), kind, exporter(urls[kind], **way))
            for port, (kind, way) in zip(ports, WAYS, strict=True)
        }
        pipelines["back-grpc"] = receiver(back_grpc, "grpc"), "otlp_grpc", exporter(by_grpc.endpoint)
        pipelines["back-http"] = receiver(back_http), "otlp_grpc", exporter(by_http.endpoint)
        with Otelcol(tmp_path / "otelcol", collector_of(pipelines)) as otelcol:
            rng, expected = random.Random(0), {}
            for port, (_, way) in zip(ports, WAYS, strict=True):
                requests = [random_request(rng, rng.randbytes(16)) for _ in range(8)]
                assert spans_of(*requests)
                for request in requests:
                    post(port, request)
                expected |= as_forwarded(requests, way)

            def all_are_back():
                assert "Dropping data" not in otelcol.log.read_text(), otelcol.log.read_text()
                return all(len(each.spans) >= len(expected) for each in (by_grpc, by_http))

            eventually(all_are_back)
    for backend in (by_grpc, by_http):
        assert by_span(*backend.requests) == expected
        assert len(backend.spans) == len(expected)


def test_the_shipped_configurations_pass_on_the_kept_traces_once_and_redacted(tmp_path):
    agents_grpc, agents_http, kept = free_ports(3)
    settings = yaml.safe_load((EXAMPLES / "fleetlens.yaml").read_text())
    (destination,) = settings["forwarding"]["destinations"]
    shipped = (EXAMPLES / "collector.yaml").read_text()
    assert f"KEPT_ADDRESS:-{destination['endpoint'].removeprefix('http://')}" in shipped
    assert f"LENS_ADDRESS:-127.0.0.1:{settings['otlp_grpc_port']}" in shipped
    destination["endpoint"] = f"http://127.0.0.1:{kept}"
    settings |= {"sampling": {**QUICK, "baseline_rate": 0, "first_runs": 0}, "limits": {"value_bytes": 100}}
    with Server(tmp_path, settings) as server, Backend("grpc") as backend:
        environment = {
            "AGENTS_GRPC_ADDRESS": f"127.0.0.1:{agents_grpc}",
            "AGENTS_HTTP_ADDRESS": f"127.0.0.1:{agents_http}",
            "KEPT_ADDRESS": f"127.0.0.1:{kept}",
            "LENS_ADDRESS": server.grpc_url.removeprefix("http://"),
            "BACKEND_ADDRESS": backend.endpoint.removeprefix("http://"),
            "BACKEND_INSECURE": "true",
        }
        with Otelcol(tmp_path / "otelcol", EXAMPLES / "collector.yaml", environment):
            healthy = Trace().llm().root()
            failed = (
                Trace().span("call", {"password": "hush", "long": "x" * 101}).llm().root(error="it broke")
            )
            post(agents_http, healthy.request())
            post(agents_http, failed.request())
            server.run(healthy, kept=False)
            eventually(lambda: len(backend.spans) >= 3)
            metrics = server.api.get("/metrics").text
    assert sorted(span.span_id for span in backend.spans) == sorted(span.span_id for span in failed.spans)
    (call,) = (span for span in backend.spans if span.name == "call")
    values = [each.value.string_value for each in call.attributes]
    assert values == ["[REDACTED]", "x" * 100 + "…[cut from 101 bytes]"]
    assert 'fleetlens_spans_total{stage="received"} 5.0' in metrics  # nothing came round again
