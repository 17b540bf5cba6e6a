"""Converts stored spans back to OTLP."""

from collections.abc import Iterable, Sequence

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from fleetlens_core.model.attribute_values import restore
from fleetlens_core.model.span import Origin, StoredSpan


def to_otlp(spans: Iterable[StoredSpan]) -> ExportTraceServiceRequest:
    """Return one request that holds the spans as they were received, grouped by resource and scope."""
    groups: dict[tuple[Origin, str], dict[tuple[Origin, str], list[StoredSpan]]] = {}
    for span in spans:
        scopes = groups.setdefault((span.resource, span.resource_schema_url), {})
        scopes.setdefault((span.scope, span.scope_schema_url), []).append(span)
    request = ExportTraceServiceRequest()
    for (resource, resource_url), scopes in groups.items():
        resource_spans = request.resource_spans.add(schema_url=resource_url)
        _fill_resource(resource_spans, resource)
        for (scope, scope_url), members in scopes.items():
            scope_spans = resource_spans.scope_spans.add(schema_url=scope_url)
            _fill_scope(scope_spans, scope)
            for span in members:
                _fill_span(scope_spans.spans.add(), span)
    return request


def _fill_resource(into: ResourceSpans, resource: Origin) -> None:
    into.resource.dropped_attributes_count = resource.dropped
    _fill_attributes(into.resource.attributes, resource.keys, resource.types, resource.values)
    for entity in resource.entities:
        into.resource.entity_refs.add().ParseFromString(entity)


def _fill_scope(into: ScopeSpans, scope: Origin) -> None:
    into.scope.name, into.scope.version = scope.name, scope.version
    into.scope.dropped_attributes_count = scope.dropped
    _fill_attributes(into.scope.attributes, scope.keys, scope.types, scope.values)


def _fill_span(into: Span, span: StoredSpan) -> None:
    into.trace_id = bytes.fromhex(span.trace_id)
    into.span_id = bytes.fromhex(span.span_id)
    into.parent_span_id = bytes.fromhex(span.parent_span_id)
    into.trace_state, into.flags, into.name = span.trace_state, span.flags, span.name
    into.kind = Span.SpanKind.ValueType(span.kind)
    into.start_time_unix_nano, into.end_time_unix_nano = span.start_time, span.end_time
    into.status.code = span.status_code  # type: ignore[assignment]
    into.status.message = span.status_message
    into.dropped_attributes_count = span.span_dropped
    into.dropped_events_count, into.dropped_links_count = span.dropped_events, span.dropped_links
    _fill_attributes(into.attributes, span.span_keys, span.span_types, span.span_values)
    for at, name in enumerate(span.event_names):
        event = into.events.add(
            time_unix_nano=span.event_times[at], name=name, dropped_attributes_count=span.event_dropped[at]
        )
        _fill_attributes(event.attributes, span.event_keys[at], span.event_types[at], span.event_values[at])
    for at, trace_id in enumerate(span.link_trace_ids):
        link = into.links.add(
            trace_id=bytes.fromhex(trace_id),
            span_id=bytes.fromhex(span.link_span_ids[at]),
            trace_state=span.link_trace_states[at],
            flags=span.link_flags[at],
            dropped_attributes_count=span.link_dropped[at],
        )
        _fill_attributes(link.attributes, span.link_keys[at], span.link_types[at], span.link_values[at])


def _fill_attributes(
    into: RepeatedCompositeFieldContainer[KeyValue],
    keys: Sequence[str],
    types: Sequence[int],
    values: Sequence[str],
) -> None:
    for key, value_type, text in zip(keys, types, values, strict=True):
        restore(into.add(key=key).value, value_type, text)
