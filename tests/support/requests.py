"""Ready-made OTLP requests."""

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testkit.traces import START, Trace, key_values


def rich_request():
    """Three spans that use every kind of field and value."""
    values = {"b": True, "i": -(2**63), "d": 0.25, "y": b"\x00\xfe", "a": [1, "é"], "m": {"k": {"e": ""}}}
    trace = Trace().llm(attributes=values).tool("search", {"q": 1}, error="timeout")
    trace.root(scores={"quality": 0.5})
    first = trace.spans[0]
    first.kind, first.flags, first.trace_state, first.dropped_attributes_count = 3, 257, "ot=th:8", 2
    first.links.add(trace_id=b"\xab" * 16, span_id=b"\xfb" * 8, attributes=key_values({"why": "retry"}))
    request = trace.request()
    request.resource_spans[0].scope_spans[0].scope.name = "library"
    return request


def logs_request(trace, *event_names):
    """One record on the trace's root for each name, with the attributes of a score."""
    request = ExportLogsServiceRequest()
    records = request.resource_logs.add().scope_logs.add().log_records
    for name in event_names:
        records.add(
            event_name=name,
            time_unix_nano=START,
            trace_id=bytes.fromhex(trace.id),
            span_id=bytes.fromhex(trace.root_id),
            attributes=key_values(
                {"gen_ai.evaluation.name": "quality", "gen_ai.evaluation.score.value": 0.25}
            ),
        )
    return request


def spans_in(request):
    """Return the spans of a request, which may be given as a message or as bytes."""
    if isinstance(request, bytes):
        request = ExportTraceServiceRequest.FromString(request)
    return [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
