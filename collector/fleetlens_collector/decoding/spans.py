"""Decodes all the trace requests of a batch into columns."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from fleetlens_collector.decoding import schema
from fleetlens_collector.decoding.attributes import (
    Attributes,
    owner_indices,
    read_attributes,
    text_offsets,
    without_nul,
)
from fleetlens_collector.decoding.columns import RowGroup, SpanColumns, SpanFrames
from fleetlens_collector.record import Record

# Column names, and the fields of the OTLP messages that they come from.
_SPAN = {
    "trace_id": "trace_id",
    "span_id": "span_id",
    "trace_state": "trace_state",
    "flags": "flags",
    "name": "name",
    "kind": "kind",
    "start_time": "start_time_unix_nano",
    "end_time": "end_time_unix_nano",
    "span_dropped": "dropped_attributes_count",
    "dropped_events": "dropped_events_count",
    "dropped_links": "dropped_links_count",
}
_EVENT = {"times": "time_unix_nano", "names": "name", "dropped": "dropped_attributes_count"}
_LINK = {
    "trace_ids": "trace_id",
    "span_ids": "span_id",
    "trace_states": "trace_state",
    "flags": "flags",
    "dropped": "dropped_attributes_count",
}
_RESOURCE = {"dropped": "dropped_attributes_count", "entities": "entity_refs"}
_SCOPE = {"name": "name", "version": "version", "dropped": "dropped_attributes_count"}


def decode_batch(records: Sequence[Record]) -> tuple[SpanFrames, SpanColumns]:
    """Return the spans in the form for normalising and in the form for storing. The two share memory."""
    by_request = schema.to_arrow(schema.TRACES, [each.payload for each in records]).field("resource_spans")
    by_resource = by_request.values.field("scope_spans")
    by_scope = by_resource.values.field("spans")
    raw = by_scope.values
    scope_group = owner_indices(by_scope.offsets.to_numpy())
    resource_group = owner_indices(by_resource.offsets.to_numpy())[scope_group]
    request = owner_indices(by_request.offsets.to_numpy())[resource_group]

    distinct_resources = by_request.values.field("resource").fill_null(b"").dictionary_encode()
    distinct_scopes = by_resource.values.field("scope").fill_null(b"").dictionary_encode()
    resources, resource_values = _row_group(_decode_distinct(schema.RESOURCE, distinct_resources), _RESOURCE)
    scopes, _ = _row_group(_decode_distinct(schema.SCOPE, distinct_scopes), _SCOPE)
    spans, span_values = _row_group(raw, _SPAN)
    events, event_values = _row_group(raw.field("events").values, _EVENT)
    spans.columns.update(
        parent_span_id=_parent_ids(raw.field("parent_span_id")),
        status_code=pc.struct_field(raw, ["status", "code"]).fill_null(0),
        status_message=without_nul(pc.struct_field(raw, ["status", "message"]).fill_null("")),
    )
    urls = pa.concat_arrays([each.values.field("schema_url") for each in (by_request, by_resource)])
    distinct_urls = without_nul(urls).dictionary_encode()
    columns = SpanColumns(
        spans=spans,
        events=events,
        links=_row_group(raw.field("links").values, _LINK)[0],
        resources=resources,
        scopes=scopes,
        schema_urls=RowGroup(
            {"url": distinct_urls.dictionary}, Attributes.empty(len(distinct_urls.dictionary))
        ),
        event_offsets=raw.field("events").offsets.to_numpy(),
        link_offsets=raw.field("links").offsets.to_numpy(),
        resource_of_span=distinct_resources.indices.take(resource_group),
        scope_of_span=distinct_scopes.indices.take(scope_group),
        resource_url_of_span=distinct_urls.indices.take(resource_group),
        scope_url_of_span=distinct_urls.indices[len(by_request.values) :].take(scope_group),
    )
    arrival = {
        "received_at": pa.array([each.received_at for each in records], pa.int64()).take(request),
        "source": pa.array([each.source.value for each in records], pa.string()).take(request),
    }
    frames = SpanFrames(
        spans=_span_frame(columns, arrival),
        attributes=_attribute_frame("row", spans.attributes, span_values),
        events=_event_frame(columns),
        event_attributes=_attribute_frame("event", events.attributes, event_values),
        resources=_attribute_dicts(resources.attributes, resource_values),
    )
    return frames, columns


def decode_spans(records: Sequence[Record]) -> SpanFrames:
    """Return only the form for normalising."""
    return decode_batch(records)[0]


def _decode_distinct(message: str, payloads: pa.DictionaryArray) -> pa.StructArray:
    return schema.to_arrow(message, payloads.dictionary.to_pylist())


def _row_group(messages: pa.StructArray, fields: dict[str, str]) -> tuple[RowGroup, pa.Array]:
    columns = {name: messages.field(field) for name, field in fields.items()}
    attributes, plain = read_attributes(messages.field("attributes"))
    return RowGroup({name: _clean_column(each) for name, each in columns.items()}, attributes), plain


def _clean_column(column: pa.Array) -> pa.Array:
    if column.type == pa.binary():
        return _hex(column)
    return without_nul(column) if column.type == pa.string() else column


def _hex(ids: pa.Array) -> pa.Array:
    if not len(ids):
        return pa.array([], pa.string())
    offsets = text_offsets(ids)
    digits = memoryview(ids.buffers()[2] or b"").hex().encode()
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets * 2), pa.py_buffer(digits))


def _parent_ids(ids: pa.Array) -> pa.Array:
    """Return the ids in hex, with "" for an id that is all zeros or has the wrong length."""
    valid = pc.and_(pc.equal(pc.binary_length(ids), 8), pc.not_equal(ids, bytes(8)))
    return _hex(pc.if_else(valid, ids, b""))


def _span_frame(columns: SpanColumns, arrival: dict[str, pa.Array]) -> pl.DataFrame:
    spans = columns.spans.columns
    same = ("trace_id", "span_id", "parent_span_id", "trace_state", "flags", "name")
    return _frame(
        row=np.arange(len(spans["span_id"]), dtype=np.uint32),
        **{name: spans[name] for name in same},
        start=spans["start_time"],
        end=spans["end_time"],
        status_code=spans["status_code"],
        status_message=spans["status_message"],
        dropped_attributes=spans["span_dropped"],
        # Polars can repeat a string without copying its bytes, which Arrow cannot.
        scope_name=pl.Series(columns.scopes.columns["name"]).gather(columns.scope_of_span.to_numpy()),
        resource=columns.resource_of_span.cast(pa.uint32()),
        **arrival,
    )


def _event_frame(columns: SpanColumns) -> pl.DataFrame:
    events = columns.events.columns
    return _frame(
        event=np.arange(len(events["names"]), dtype=np.uint32),
        row=owner_indices(columns.event_offsets),
        name=events["names"],
        time=events["times"],
    )


def _attribute_frame(owner: str, attributes: Attributes, values: pa.Array) -> pl.DataFrame:
    return _frame(**{owner: owner_indices(attributes.offsets)}, key=attributes.keys, value=values)


def _frame(**columns: pa.Array | pl.Series) -> pl.DataFrame:
    return pl.DataFrame(columns)


def _attribute_dicts(attributes: Attributes, values: pa.Array) -> list[dict[str, str]]:
    pairs = list(zip(attributes.keys.to_pylist(), values.to_pylist(), strict=True))
    return [
        {key: value for key, value in pairs[start:end] if value is not None}
        for start, end in pairwise(attributes.offsets.tolist())
    ]
