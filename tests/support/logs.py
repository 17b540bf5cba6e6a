"""Builds log requests, as coding agents and GenAI instrumentations send them."""

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from fleetlens_core.clock import SECOND
from testkit.traces import START, any_value, key_values


class Log:
    """Each event is a second after the one before."""

    def __init__(self, service, common=None, *, at=START):
        self.service, self.common, self.now = service, common or {}, at
        self.records = []

    def event(self, name, attributes=None, *, trace=None, span_id=None, body=None, **more):
        self.now += SECOND
        pairs = key_values({"event.name": name, **self.common, **(attributes or {}), **more})
        record = {"time_unix_nano": self.now, "attributes": pairs, "body": body and any_value(body)}
        if trace:
            record |= {
                "trace_id": bytes.fromhex(trace.id),
                "span_id": bytes.fromhex(span_id or trace.root_id),
            }
        self.records.append(record)
        return self

    def request(self, start=0, end=None):
        request = ExportLogsServiceRequest()
        resource = {"attributes": key_values({"service.name": self.service})}
        request.resource_logs.add(resource=resource).scope_logs.add(log_records=self.records[start:end])
        return request


def sent_by(scope, trace):
    """Return the trace's request, with this instrumentation scope."""
    request = trace.request()
    for resource in request.resource_spans:
        for each in resource.scope_spans:
            each.scope.name = scope
    return request
