"""Refuses the spans and log records that a limited token sends in another team's name.

Values are read as the normaliser reads them, before redaction. An item that names no value is accepted: most
frameworks name the agent or the tenant on only one span of a run. If the token allows exactly one value, it
is added to the item's resource, so that the run has an owner from its first span.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from fleetlens_collector.decoding.columns import SpanFrames
from fleetlens_collector.decoding.spans import decode_spans
from fleetlens_collector.normalising.attributes import AttributePicker, resource_label_keys
from fleetlens_collector.otlp.parse import REQUESTS, Parsed
from fleetlens_collector.record import Record, Signal
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.events import DETAIL_EVENTS
from fleetlens_core.conventions.registry import active_conventions, fact_attributes, label_attributes
from fleetlens_core.model.dimensions import SENDER_AGENT
from fleetlens_core.model.owners import Limits
from fleetlens_core.model.score import Source
from fleetlens_core.model.span_owners import OWNER_LABELS
from fleetlens_core.settings import Settings

_AGENT_FACT = "agent fact"  # a span can name its agent both as a fact and as a dimension
_MAX_QUOTED = 100
_EMPTY = (AnyValue(), AnyValue(string_value=""))


class Claims:
    """It keeps no state, so threads can share it."""

    def __init__(self, settings: Settings) -> None:
        conventions, labels = active_conventions(settings), label_attributes(settings)
        sources = {name: labels.get(name, ()) for name in OWNER_LABELS}
        self._picker = AttributePicker({**sources, _AGENT_FACT: fact_attributes(conventions, Fact.AGENT)})
        self._resource_keys = resource_label_keys(labels, conventions)

    def keep_own(self, signal: Signal, parsed: Parsed, limits: Limits) -> Parsed:
        if not parsed.items:
            return parsed
        payload = parsed.payload if signal is Signal.TRACES else _logs_as_spans(parsed.payload)
        record = Record(
            signal=Signal.TRACES, payload=payload, items=parsed.items, received_at=0, source=Source.AGENT
        )
        outside = dict(self._outside(decode_spans([record]), limits))
        request, position = REQUESTS[signal].FromString(parsed.payload), 0
        self._add_defaults(_by_resource(signal, request), limits)
        if not outside:
            return Parsed(request.SerializeToString(), parsed.items, parsed.rejected, parsed.message)
        for items in _item_lists(signal, request):
            count = len(items)
            for at in reversed(range(count)):
                if position + at in outside:
                    del items[at]
            position += count
        name, value = outside[min(outside)]
        message = (
            f"{'Spans' if signal is Signal.TRACES else 'Log records'} refused for a value that this token's"
            f" `where` does not allow: {len(outside)}. The first has the {name} {value[:_MAX_QUOTED]!r}."
        )
        return Parsed(
            request.SerializeToString(),
            parsed.items - len(outside),
            parsed.rejected + len(outside),
            f"{parsed.message} {message}".strip(),
        )

    def _add_defaults(self, by_resource: Sequence[Any], limits: Limits) -> None:
        for name, allowed in limits.items():
            if len(allowed) != 1:
                continue
            label = SENDER_AGENT if name == "agent" else name
            keys = [key for each, key in self._resource_keys if each == label]
            for attributes in (each.resource.attributes for each in by_resource):
                for empty in [each for each in attributes if each.key in keys and each.value in _EMPTY]:
                    attributes.remove(empty)
                if not any(each.key in keys for each in attributes):
                    attributes.add(key=keys[-1]).value.string_value = next(iter(allowed))

    def _outside(self, frames: SpanFrames, limits: Limits) -> Iterator[tuple[int, tuple[str, str]]]:
        """Yield a span's index, with a dimension and its value, for each value that is not allowed."""
        yield from self._outside_in(frames.attributes, frames.spans["row"], limits)
        if frames.events.height:
            details = frames.events.filter(pl.col("name").is_in(DETAIL_EVENTS))
            attributes = frames.event_attributes.join(details, on="event", how="semi")
            yield from self._outside_in(attributes.rename({"event": "row"}), frames.events["row"], limits)
        by_resource = {}
        for index, resource in enumerate(frames.resources):
            labels = {name: value for name, key in self._resource_keys if (value := resource.get(key))}
            for label, name in OWNER_LABELS.items():
                if name in limits and label in labels and labels[label] not in limits[name]:
                    by_resource[index] = name, labels[label]
        for row, index in enumerate(frames.spans["resource"] if by_resource else ()):
            if index in by_resource:
                yield row, by_resource[index]

    def _outside_in(
        self, attributes: pl.DataFrame, span_of_row: pl.Series, limits: Limits
    ) -> Iterator[tuple[int, tuple[str, str]]]:
        picked = self._picker.with_columns(span_of_row.to_frame("span"), attributes).drop("span")
        for column in picked:
            name = "agent" if column.name == _AGENT_FACT else OWNER_LABELS[column.name]
            if name in limits and column.null_count() < len(column):
                # Some senders write the agent's name as a JSON string.
                values = column.str.strip_chars('"') if column.name == _AGENT_FACT else column
                refused = ~values.is_in(list(limits[name])) & values.is_not_null()
                for row, value in zip(span_of_row.filter(refused), values.filter(refused), strict=True):
                    yield row, (name, value)


def _by_resource(signal: Signal, request: Any) -> Sequence[Any]:
    return list(request.resource_spans if signal is Signal.TRACES else request.resource_logs)


def _item_lists(signal: Signal, request: Any) -> Iterator[Any]:
    """Yield each scope's spans or log records, in order."""
    if signal is Signal.TRACES:
        return (scope.spans for each in request.resource_spans for scope in each.scope_spans)
    return (scope.log_records for each in request.resource_logs for scope in each.scope_logs)


def _logs_as_spans(payload: bytes) -> bytes:
    """Return a span for each log record, with its attributes and its resource."""
    spans = ExportTraceServiceRequest()
    logs: Any = REQUESTS[Signal.LOGS].FromString(payload)
    for each in logs.resource_logs:
        into = spans.resource_spans.add(resource=each.resource).scope_spans.add().spans
        for record in (record for scope in each.scope_logs for record in scope.log_records):
            into.add(attributes=record.attributes)
    return spans.SerializeToString()
