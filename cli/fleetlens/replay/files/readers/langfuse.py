"""Langfuse's traces, observations and scores, from its download button or its public API.

An observation becomes the span that Langfuse's SDK would have sent, and a score becomes a log event.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from fleetlens.replay.files.readers.otlp import (
    Attributes,
    Document,
    Reader,
    Span,
    key_values,
    log_request,
    trace_requests,
)
from fleetlens.replay.files.readers.values import (
    Fields,
    Warn,
    decoded,
    nanoseconds,
    number,
    span_id,
    trace_id,
)
from fleetlens_core.clock import SECOND
from fleetlens_core.conventions import events
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.registry import CONVENTIONS, fact_attributes

# Langfuse keeps these parts of an OpenTelemetry span in the metadata.
_SPAN_PARTS = ("attributes", "resourceAttributes", "scope")
_INPUT_COUNTS = set(fact_attributes(CONVENTIONS, Fact.INPUT_TOKENS))
_TYPES = ("GENERATION", "SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER")
_MODEL = ("model", "providedModelName")
_TYPE = "langfuse.observation.type"


@dataclass
class _Trace:
    record: Fields | None = None
    observations: dict[str, Fields] = field(default_factory=dict)
    scores: list[Fields] = field(default_factory=list)


def _is_observation(record: Fields) -> bool:
    typical = record.has("parentObservationId", "usageDetails") or record.text("type") in _TYPES
    required = ("id", "traceId", "type", "startTime")
    return typical and not record.has("attributes") and all(map(record.has, required))


def _is_score(record: Fields) -> bool:
    return all(record.has(key) for key in ("name", "dataType", "source", "timestamp"))


def _is_trace(record: Fields) -> bool:
    typical = record.has("htmlPath", "bookmarked") or any(
        map(_is_observation, record.objects("observations"))
    )
    return typical and record.has("id") and record.has("timestamp")


def _recognises(record: Document) -> bool:
    fields = Fields(record)
    return _is_observation(fields) or _is_score(fields) or _is_trace(fields)


def _read(records: list[Document], warn: Warn) -> Iterator[Document]:
    traces: dict[str, _Trace] = defaultdict(_Trace)
    for record in map(Fields, records):
        if _is_observation(record):
            traces[trace_id(record.get("traceId"))].observations[span_id(record.get("id"))] = record
        elif _is_score(record):
            traces[_scored(record)[0]].scores.append(record)
        else:
            trace = traces[trace_id(record.get("id"))]
            trace.record = record
            trace.scores += record.objects("scores")
            for each in record.objects("observations"):
                trace.observations.setdefault(span_id(each.get("id")), each)
    for key, trace in traces.items():
        spans = [_span(key, each, warn) for each in trace.observations.values()]
        parents = {span.parent_id for span in spans}
        for span, observation in zip(spans, trace.observations.values(), strict=True):
            if span.span_id in parents and _is_empty_generation(observation):
                span.attributes[_TYPE] = "span"
        yield from trace_requests(_with_root(key, trace.record, spans, warn) if trace.record else spans)
        if scores := [event for score in trace.scores if (event := _score(key, score, warn))]:
            yield log_request(scores, {})


def _is_empty_generation(record: Fields) -> bool:
    """A generation with no model and no usage is no model call, if it is only there to hold other steps."""
    return record.text("type") == "GENERATION" and not (record.get(*_MODEL) or _usage(record))


def _with_root(key: str, trace: Fields, spans: list[Span], warn: Warn) -> list[Span]:
    """Put the trace's own fields on its root. Before Langfuse used OpenTelemetry, no span was the root."""
    root = _span(key, trace, warn)
    tops = [span for span in spans if not span.parent_id]
    if len(tops) == 1 and (tops[0].scope or tops[0].name == root.name):
        tops[0].attributes = {**root.attributes, **tops[0].attributes}
        return spans
    if not spans:
        warn("A list of Langfuse traces has no model calls. They are in the list of observations.")
        root.end += int((number(trace.get("latency")) or 0) * SECOND)
    root.span_id = span_id(f"root of {key}")
    root.start = min([root.start, *(span.start for span in spans)])
    root.end = max([root.end, *(span.end for span in spans)])
    for span in tops:
        span.parent_id = root.span_id
    return [root, *spans]


def _span(key: str, record: Fields, warn: Warn) -> Span:
    """Convert an observation or a trace, which have most fields in common."""
    metadata = Fields(record.mapping("metadata"))
    scope = Fields(metadata.mapping("scope"))
    owner = "observation" if record.has("startTime") else "trace"
    start = nanoseconds(record.get("startTime", "timestamp"), warn)
    # The span's original attributes, whose token counts are used if it has any. A trace's metadata only
    # repeats its root's.
    sent = metadata.mapping("attributes") if owner == "observation" else {}
    attributes = {
        _TYPE: record.text("type").lower() or "span",
        "langfuse.observation.level": record.get("level"),
        "langfuse.observation.status_message": record.get("statusMessage"),
        "langfuse.observation.input": _as_text(record.get("input")),
        "langfuse.observation.output": _as_text(record.get("output")),
        "langfuse.observation.model.name": record.get(*_MODEL),
        "langfuse.observation.model.parameters": _as_text(record.mapping("modelParameters") or None),
        "langfuse.observation.usage_details": None
        if sent.keys() & _INPUT_COUNTS
        else _as_text(_usage(record)),
        "langfuse.observation.cost_details": _as_text(_cost(record)),
        "langfuse.observation.prompt.name": record.get("promptName"),
        "langfuse.observation.prompt.version": record.get("promptVersion"),
        "langfuse.trace.name": record.get("name" if owner == "trace" else "traceName"),
        "langfuse.trace.tags": record.get("tags") or None,
        "langfuse.session.id": record.get("sessionId"),
        "langfuse.user.id": record.get("userId"),
        "langfuse.environment": record.get("environment"),
        "langfuse.release": record.get("release"),
        "langfuse.version": record.get("version"),
    }
    for name, value in metadata.original.items():
        if name not in _SPAN_PARTS:
            attributes[f"langfuse.{owner}.metadata.{name}"] = _as_text(value)
    failed = record.text("level") == "ERROR"
    return Span(
        trace_id=key,
        span_id=span_id(record.get("id")),
        parent_id="" if record.get("isRootObservation") else span_id(record.get("parentObservationId")),
        name=record.text("name"),
        start=start,
        end=nanoseconds(record.get("endTime"), warn) or start,
        attributes=sent | _stated(attributes),
        resource=metadata.mapping("resourceAttributes"),
        scope=scope.text("name"),
        scope_version=scope.text("version"),
        status="ERROR" if failed else "",
        status_message=record.text("statusMessage") if failed else "",
    )


def _usage(record: Fields) -> Attributes | None:
    """Langfuse writes zeros for a call whose usage it does not know."""
    older = Fields(record.mapping("usage"))
    if (older.text("unit") or record.text("unit") or "TOKENS") != "TOKENS":
        return None
    usage = record.mapping("usageDetails") or {
        "input": older.get("input") or record.get("promptTokens", "inputUsage"),
        "output": older.get("output") or record.get("completionTokens", "outputUsage"),
        "total": older.get("total") or record.get("totalTokens", "totalUsage"),
    }
    return _stated(usage) if any(usage.values()) else None


def _cost(record: Fields) -> Attributes | None:
    if not record.has("startTime"):  # a trace's cost is the sum of its observations'
        return None
    total = number(record.get("calculatedTotalCost", "totalCost"))
    return {**({"total": float(total)} if total else {}), **record.mapping("costDetails")} or None


def _scored(score: Fields) -> tuple[str, str]:
    """Return the trace id and span id of what is scored. Version 3 of the API has them in a `subject`."""
    subject = Fields(score.get("subject"))
    match subject.get("kind"):
        case "trace":
            return trace_id(subject.get("id")), ""
        case "observation":
            return trace_id(subject.get("traceId")), span_id(subject.get("id"))
    return trace_id(score.get("traceId")), span_id(score.get("observationId"))


def _score(key: str, score: Fields, warn: Warn) -> Document | None:
    data_type = score.text("dataType")
    if not key or data_type in ("TEXT", "CORRECTION"):
        warn("Langfuse scores that are free text, or that name no trace, were left out.")
        return None
    attributes = {events.EVALUATION_NAME: score.get("name")}
    if data_type == "CATEGORICAL":  # its number is only a position in a list
        attributes[events.EVALUATION_LABEL] = score.get("stringValue", "value")
    else:
        attributes[events.EVALUATION_VALUE] = score.get("value")
    return {
        "eventName": events.EVALUATION_EVENT,
        "traceId": key,
        "spanId": _scored(score)[1],
        "timeUnixNano": nanoseconds(score.get("timestamp"), warn),
        "attributes": key_values(attributes),
    }


def _stated(values: Attributes) -> Attributes:
    return {key: value for key, value in values.items() if value is not None}


def _as_text(value: object) -> str | None:
    """The download holds JSON inside strings, and the API does not. Both give the same text."""
    value = decoded(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


READER = Reader("Langfuse", _recognises, _read)
