"""Traces as OTLP JSON, one request a line, which `analyze` and the Collector's file receiver read."""

from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from google.protobuf.json_format import MessageToDict

from fleetlens_analytics.incidents.reads import read_incident
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.services.traces import readable
from fleetlens_core.model.score import Score, Source
from fleetlens_core.queries.spans import StoredSpan, read_spans, to_otlp
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_SPANS_PER_LINE = 512  # the SDKs' batch size, so that a line is a request of ordinary size
_MOST_SCORES = 10_000


def export_trace(store: Store, settings: Settings, trace_id: str) -> Iterator[bytes]:
    """Refuses at once, and reads only as the lines are taken."""
    readable(store, settings, trace_id)
    return _lines(store, settings, [trace_id])


def export_examples(store: Store, settings: Settings, incident_id: str) -> Iterator[bytes]:
    """Those of an incident's examples that can still be read."""
    view = read_incident(store, incident_id, settings.queries.limits())
    if view is None:
        raise ApiError(Code.NOT_FOUND, "There is no such incident.")
    present = []
    for trace_id in view.incident.examples:
        with suppress(ApiError):
            readable(store, settings, trace_id)
            present.append(trace_id)
    if not present:
        raise ApiError(Code.NOT_FOUND, "The incident has no example whose spans are still stored.")
    return _lines(store, settings, present)


def _lines(store: Store, settings: Settings, trace_ids: Iterable[str]) -> Iterator[bytes]:
    limits = settings.queries.limits()
    for trace_id in trace_ids:
        after = ""
        while spans := read_spans(store, trace_id, after=after, limit=_SPANS_PER_LINE, limits=limits):
            yield msgspec.json.encode(_trace_request(spans)) + b"\n"
            after = spans[-1].span_id
        # A grader's scores are in no span, and a cohort's examples mean little without them.
        scores = store.select(
            Score,
            "FROM scores WHERE trace_id = {id:String} AND source = {source:String}"
            f" ORDER BY scored_at DESC LIMIT {_MOST_SCORES}",
            {"id": trace_id, "source": Source.GRADER.value},
            limits,
        )
        if scores:
            records = [_score_event(score) for score in scores]
            yield msgspec.json.encode({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}) + b"\n"


def _trace_request(spans: list[StoredSpan]) -> dict[str, Any]:
    """OTLP JSON is protobuf's JSON, but with enums as numbers and ids in hex."""
    request = MessageToDict(to_otlp(spans), use_integers_for_enums=True)
    for resource in request["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for holder in (span, *span.get("links", ())):
                    for key in holder.keys() & {"traceId", "spanId", "parentSpanId"}:
                        holder[key] = b64decode(holder[key]).hex()
    return request


def _score_event(score: Score) -> dict[str, Any]:
    attributes = {
        "gen_ai.evaluation.name": score.name,
        "gen_ai.evaluation.score.value": score.value,
        "gen_ai.evaluation.score.label": score.label or None,
        "gen_ai.response.id": score.response_id or None,
    }
    return {
        "timeUnixNano": str(score.scored_at),
        "eventName": "gen_ai.evaluation.result",
        "traceId": score.trace_id,
        "spanId": score.span_id,
        "attributes": [
            {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
            for key, value in attributes.items()
            if value is not None
        ],
    }
