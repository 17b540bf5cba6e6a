"""Reads scores from span events, log events and span attributes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import polars as pl
from msgspec.structs import replace

from fleetlens_collector.decoding.columns import SpanFrames
from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.normalising.step_columns import MAX_NAME_CHARS
from fleetlens_core.clock import plausible
from fleetlens_core.conventions.events import (
    EVALUATION_EVENT,
    EVALUATION_LABEL,
    EVALUATION_NAME,
    EVALUATION_RESPONSE_ID,
    EVALUATION_VALUE,
)
from fleetlens_core.model.score import Score, Source

_SPAN_COLUMNS = ("trace_id", "span_id", "response_id", "ended_at", "received_at", "source")


def from_event(event: LogEvent, span_response_id: str | None = None) -> Iterator[Score]:
    """Yield the score in an evaluation event, if it has a name and either a value or a label.

    An evaluator may send the event in its own trace and name the scored call only by its response id. So the
    score is yielded once for the event's trace, and once more for a response id that is not the span's own.
    """
    attributes = event.attributes
    value, label = _value_or_label(attributes.get(EVALUATION_VALUE) or "")
    score = Score(
        trace_id=event.trace_id,
        span_id=event.span_id,
        response_id=(attributes.get(EVALUATION_RESPONSE_ID) or span_response_id or "")[:MAX_NAME_CHARS],
        name=(attributes.get(EVALUATION_NAME) or "")[:MAX_NAME_CHARS],
        value=value,
        label=(attributes.get(EVALUATION_LABEL) or label)[:MAX_NAME_CHARS],
        source=event.source,
        scored_at=event.time if plausible(event.time, event.received_at) else event.received_at,
    )
    if not score.name or (value is None and not score.label):
        return
    if score.trace_id:
        yield score
    if score.response_id and score.response_id != span_response_id:
        yield replace(score, trace_id="", span_id="")


def from_span_events(spans: pl.DataFrame, frames: SpanFrames) -> Iterator[Score]:
    events = frames.events.filter(pl.col("name") == EVALUATION_EVENT)
    if not events.height:
        return
    attributes: dict[int, dict[str, str]] = defaultdict(dict)
    pairs = frames.event_attributes.join(events, on="event", how="semi").select("event", "key", "value")
    for event, key, value in pairs.iter_rows():
        attributes[event][key] = value
    owners = spans.select(_SPAN_COLUMNS)[events["row"]].iter_rows()
    for (event, time), owner in zip(events.select("event", "time").iter_rows(), owners, strict=True):
        trace_id, span_id, response_id, ended_at, received_at, source = owner
        logged = LogEvent(
            name=EVALUATION_EVENT,
            trace_id=trace_id,
            span_id=span_id,
            time=time if plausible(time, received_at) else ended_at,
            body=None,
            attributes=attributes[event],
            received_at=received_at,
            source=Source(source),
        )
        yield from from_event(logged, response_id)


def from_attributes(spans: pl.DataFrame, columns: Mapping[str, str]) -> Iterator[Score]:
    """Yield the scores that the `scores` settings read from attributes. `columns` maps names to columns."""
    for name, column in columns.items():
        scored = spans.select(*_SPAN_COLUMNS, column).drop_nulls(column)
        for trace_id, span_id, response_id, ended_at, _, source, sent in scored.iter_rows():
            value, label = _value_or_label(sent)
            if value is not None or label:
                yield Score(
                    trace_id=trace_id,
                    span_id=span_id,
                    response_id=response_id or "",
                    name=name,
                    value=value,
                    label=label[:MAX_NAME_CHARS],
                    source=Source(source),
                    scored_at=ended_at,
                )


def _value_or_label(sent: str) -> tuple[float | None, str]:
    """Return (number, "") if the text is a number or a boolean, and (None, text) if it is a label."""
    if sent in ("true", "false"):
        return float(sent == "true"), ""
    try:
        value = float(sent)
    except ValueError:
        return None, sent
    return (value if math.isfinite(value) else None), ""
