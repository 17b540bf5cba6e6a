"""Exports traces as OTLP JSON, with one request on each line.

`fleetlens analyze` and the OpenTelemetry Collector's file receiver both read this format.
"""

from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

from fleetlens_api.errors import ApiError, Code
from fleetlens_api.services.incidents import find_incident
from fleetlens_api.services.traces import require_spans
from fleetlens_core.conventions import events
from fleetlens_core.model.score import Score
from fleetlens_core.model.span import StoredSpan
from fleetlens_core.model.span_export import to_otlp
from fleetlens_core.queries.scores import grader_scores
from fleetlens_core.queries.spans import read_spans
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SPANS_PER_LINE = 512  # the SDKs' batch size, so that a line is a request of ordinary size
_MAX_SCORES = 10_000


def export_trace(store: Store, settings: Settings, trace_id: str) -> Iterator[bytes]:
    """Raise an error now if the trace cannot be read. The spans are read later, as the lines are consumed."""
    require_spans(store, settings, trace_id)
    return _lines(store, settings, [trace_id])


def export_examples(store: Store, settings: Settings, incident_id: str) -> Iterator[bytes]:
    """Export the incident's example traces, skipping any whose spans are gone."""
    view = find_incident(store, settings, incident_id)
    if view is None:
        raise ApiError(Code.NOT_FOUND, "There is no such incident.")
    available = []
    for trace_id in view.incident.examples:
        with suppress(ApiError):
            require_spans(store, settings, trace_id)
            available.append(trace_id)
    if not available:
        raise ApiError(Code.NOT_FOUND, "The incident has no example whose spans are still stored.")
    return _lines(store, settings, available)


def _lines(store: Store, settings: Settings, trace_ids: Iterable[str]) -> Iterator[bytes]:
    limits = settings.queries.limits()
    for trace_id in trace_ids:
        after = ""
        while spans := read_spans(store, trace_id, after=after, limit=_SPANS_PER_LINE, limits=limits):
            yield msgspec.json.encode(_trace_request(spans)) + b"\n"
            after = spans[-1].span_id
        # A grader's scores are not part of any span, but they show why a cohort's example is bad.
        if scores := grader_scores(store, trace_id, _MAX_SCORES, limits):
            records = [_score_event(score) for score in scores]
            yield msgspec.json.encode({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}) + b"\n"


def _trace_request(spans: list[StoredSpan]) -> dict[str, Any]:
    """Return an export request in OTLP JSON: protobuf's JSON, but with enums as numbers and ids in hex."""
    request = MessageToDict(to_otlp(spans), use_integers_for_enums=True)
    for resource in request["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for span_or_link in (span, *span.get("links", ())):
                    for key in span_or_link.keys() & {"traceId", "spanId", "parentSpanId"}:
                        span_or_link[key] = b64decode(span_or_link[key]).hex()
    return request


def _score_event(score: Score) -> dict[str, Any]:
    attributes = {
        events.EVALUATION_NAME: score.name,
        events.EVALUATION_VALUE: score.value,
        events.EVALUATION_LABEL: score.label or None,
        events.EVALUATION_RESPONSE_ID: score.response_id or None,
    }
    return {
        "timeUnixNano": str(score.scored_at),
        "eventName": events.EVALUATION_EVENT,
        "traceId": score.trace_id,
        "spanId": score.span_id,
        "attributes": [
            {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
            for key, value in attributes.items()
            if value is not None
        ],
    }
