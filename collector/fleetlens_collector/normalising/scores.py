"""Scores in span events, log events and span attributes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import polars as pl
from msgspec.structs import replace

from fleetlens_collector.frames import LogEvent, SpanFrames
from fleetlens_collector.normalising.scalars import LONGEST_NAME
from fleetlens_core.clock import plausible
from fleetlens_core.model.score import Score, Source

EVALUATION_EVENT = "gen_ai.evaluation.result"

_SPAN_COLUMNS = ("trace_id", "span_id", "response_id", "ended_at", "received_at", "source")


def from_event(event: LogEvent, span_response_id: str | None = None) -> Iterator[Score]:
    """Nothing unless it has a name, a value or label, and something that it is about.

    An evaluator may emit the event within a trace of its own, so a response id is followed as well.
    """
    attributes = event.attributes
    value, label = _reading(attributes.get("gen_ai.evaluation.score.value") or "")
    score = Score(
        trace_id=event.trace_id,
        span_id=event.span_id,
        response_id=(attributes.get("gen_ai.response.id") or span_response_id or "")[:LONGEST_NAME],
        name=(attributes.get("gen_ai.evaluation.name") or "")[:LONGEST_NAME],
        value=value,
        label=(attributes.get("gen_ai.evaluation.score.label") or label)[:LONGEST_NAME],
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
    theirs = frames.event_attributes.join(events, on="event", how="semi").select("event", "key", "value")
    for event, key, value in theirs.iter_rows():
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
    """`columns` gives the column that was picked for each score's name."""
    for name, column in columns.items():
        scored = spans.select(*_SPAN_COLUMNS, column).drop_nulls(column)
        for trace_id, span_id, response_id, ended_at, _, source, sent in scored.iter_rows():
            value, label = _reading(sent)
            if value is not None or label:
                yield Score(
                    trace_id=trace_id,
                    span_id=span_id,
                    response_id=response_id or "",
                    name=name,
                    value=value,
                    label=label[:LONGEST_NAME],
                    source=Source(source),
                    scored_at=ended_at,
                )


def _reading(sent: str) -> tuple[float | None, str]:
    """A value or a label."""
    if sent in ("true", "false"):
        return float(sent == "true"), ""
    try:
        value = float(sent)
    except ValueError:
        return None, sent
    return (value if math.isfinite(value) else None), ""
