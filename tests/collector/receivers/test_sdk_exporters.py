"""The real OpenTelemetry Python SDK, with each of its exporters and compressions."""

from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from testkit.server import Server
from tests.support.requests import spans_in

CALL = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.output_tokens": 20}
EXPECTED = {"agent": "support", "spans": 3, "llm_calls": 2, "input_tokens": 2500, "output_tokens": 40}


def run_agent(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("agent")
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    with tracer.start_as_current_span("invoke_agent support", attributes=agent) as root:
        for tokens in (1000, 1500):
            tracer.start_span("chat gpt-4o", attributes={**CALL, "gen_ai.usage.input_tokens": tokens}).end()
    provider.shutdown()
    return f"{root.get_span_context().trace_id:032x}"


def run_with_each_exporter(server):
    url = f"{server.http_url}/v1/traces"
    return [
        run_agent(GrpcExporter(server.grpc_url)),
        run_agent(GrpcExporter(server.grpc_url, compression=grpc.Compression.Gzip)),
        run_agent(HttpExporter(url)),
        run_agent(HttpExporter(url, compression=Compression.Gzip)),
        run_agent(HttpExporter(url, compression=Compression.Deflate)),
    ]


def test_every_exporter_delivers_its_spans_to_the_spool(receivers):
    ports = SimpleNamespace(
        grpc_url=f"http://{receivers.target}", http_url=str(receivers.http.base_url).rstrip("/")
    )
    traces = run_with_each_exporter(ports)
    spooled = [span.trace_id.hex() for record in receivers.spooled() for span in spans_in(record.payload)]
    assert spooled == [trace for trace in traces for _ in range(3)]


@pytest.mark.system
def test_runs_from_the_sdk_come_back_from_the_api_also_after_a_restart(tmp_path):
    with Server(tmp_path) as server:
        traces = run_with_each_exporter(server)
        for trace in traces:
            server.run(trace, **EXPECTED)

        traces += run_with_each_exporter(server)
        assert server.stop() == 0
        assert list(server.data_dir.glob("spool/*")) == []

        server.start()
        for trace in traces:
            server.run(trace, **EXPECTED)
            assert len(server.api.get(f"/api/v1/traces/{trace}").json()["spans"]) == 3
        assert len(server.api.get("/api/v1/runs").json()["items"]) == len(traces)
