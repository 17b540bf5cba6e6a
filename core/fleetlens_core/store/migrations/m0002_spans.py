"""Whole spans, hot and kept, the view that other tools read them through, and what has been forwarded."""

from fleetlens_core.store.migrations.schema import BY_TRACE, FEW_MERGES, Change, Table, View

# A sender's time may be any 64 bits; DateTime64(9) ends in 2262.
_TIMESTAMP = "fromUnixTimestamp64Nano(toInt64(least({}, 9223372036000000000)))"
_STARTED = _TIMESTAMP.format("start_time")

# Attributes are three arrays of one length: keys, types (`ValueType`) and values as text. Sorting by
# trace puts a conversation's messages side by side, where ZSTD stores the repeated history once.
_COLUMNS = f"""
    batch_id LowCardinality(String),
    trace_id String CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    parent_span_id String CODEC(ZSTD(1)),
    trace_state String,
    flags UInt32,
    name String CODEC(ZSTD(1)),
    kind Int32,
    start_time UInt64 CODEC(ZSTD(1)),
    end_time UInt64 CODEC(ZSTD(1)),
    status_code Int32,
    status_message String CODEC(ZSTD(1)),
    span_keys Array(LowCardinality(String)) CODEC(ZSTD(1)),
    span_types Array(UInt8) CODEC(ZSTD(1)),
    span_values Array(String) CODEC(ZSTD(1)),
    span_dropped UInt32,
    event_times Array(UInt64),
    event_names Array(String) CODEC(ZSTD(1)),
    event_keys Array(Array(LowCardinality(String))),
    event_types Array(Array(UInt8)),
    event_values Array(Array(String)) CODEC(ZSTD(1)),
    event_dropped Array(UInt32),
    dropped_events UInt32,
    link_trace_ids Array(String),
    link_span_ids Array(String),
    link_trace_states Array(String),
    link_flags Array(UInt32),
    link_keys Array(Array(String)),
    link_types Array(Array(UInt8)),
    link_values Array(Array(String)),
    link_dropped Array(UInt32),
    dropped_links UInt32,
    resource LowCardinality(String) CODEC(ZSTD(1)),
    resource_schema_url LowCardinality(String),
    scope LowCardinality(String) CODEC(ZSTD(1)),
    scope_schema_url LowCardinality(String),
    content_bytes UInt64 DEFAULT byteSize(span_values, event_values, link_values, status_message),
    INDEX by_batch batch_id TYPE minmax GRANULARITY 1,
    INDEX by_start {_STARTED} TYPE minmax GRANULARITY 1
"""
# Rows may be large. One trace is read at a time, and a merge holds a block of each part, so granules and
# blocks are small. A batch is written as one file: with a file for each column it would take 100 MB more.
_GRANULES = {
    "index_granularity": 1024,
    "index_granularity_bytes": 2**20,
    "merge_max_block_size_bytes": 2 * 2**20,
    "min_bytes_for_wide_part": 64 * 2**20,
}

_MAP = "CAST(mapFromArrays({}, {}), 'Map(LowCardinality(String), String)')"
_MAPS = f"arrayMap((k, v) -> {_MAP.format('k', 'v')}, {{}}, {{}})"
_RESOURCE_KEYS = "JSONExtract(toString(resource), 'keys', 'Array(String)')"
_RESOURCE_VALUES = "JSONExtract(toString(resource), 'values', 'Array(String)')"
_KINDS = "['Internal', 'Server', 'Client', 'Producer', 'Consumer']"
_EXPORTER_COLUMNS = {
    "ParentSpanId": "parent_span_id",
    "TraceState": "trace_state",
    "SpanName": "name",
    "SpanKind": f"transform(kind, [1, 2, 3, 4, 5], {_KINDS}, 'Unspecified')",
    "ServiceName": f"{_RESOURCE_VALUES}[indexOf({_RESOURCE_KEYS}, 'service.name')]",
    "ResourceAttributes": _MAP.format(_RESOURCE_KEYS, _RESOURCE_VALUES),
    "ScopeName": "JSONExtractString(toString(scope), 'name')",
    "ScopeVersion": "JSONExtractString(toString(scope), 'version')",
    "SpanAttributes": _MAP.format("span_keys", "span_values"),
    "Duration": "if(start_time > 0 AND end_time > start_time, toUInt64(end_time - start_time), 0)",
    "StatusCode": "transform(status_code, [1, 2], ['Ok', 'Error'], 'Unset')",
    "StatusMessage": "status_message",
    "Events.Timestamp": f"arrayMap(t -> {_TIMESTAMP.format('t')}, event_times)",
    "Events.Name": "event_names",
    "Events.Attributes": _MAPS.format("event_keys", "event_values"),
    "Links.TraceId": "link_trace_ids",
    "Links.SpanId": "link_span_ids",
    "Links.TraceState": "link_trace_states",
    "Links.Attributes": _MAPS.format("link_keys", "link_values"),
}
_LATEST = ", ".join(f"argMax({value}, end_time) AS `{name}`" for name, value in _EXPORTER_COLUMNS.items())

CHANGES: list[Change] = [
    Table(
        name="hot_spans",
        columns=_COLUMNS,
        partition_by="intDiv(inserted_at, 600000000000)",
        order_by="trace_id, span_id",
        shard_by=BY_TRACE,
        settings={**_GRANULES, **FEW_MERGES, "non_replicated_deduplication_window": 1000},
    ),
    Table(
        name="spans",
        columns=_COLUMNS,
        partition_by="intDiv(inserted_at, 86400000000000)",
        order_by="trace_id, span_id",
        shard_by=BY_TRACE,
        retention="spans",
        settings={**_GRANULES, "ttl_only_drop_parts": 1},
    ),
    # GROUP BY rather than LIMIT BY: ClickHouse moves a filter on a grouping key down to the indexes.
    View(
        name="otel_traces",
        select=f"""
            SELECT {_STARTED} AS Timestamp, trace_id AS TraceId, span_id AS SpanId, {_LATEST}
            FROM (SELECT * FROM hot_spans UNION ALL SELECT * FROM spans)
            GROUP BY TraceId, SpanId, Timestamp
        """,
    ),
    Table(
        name="forwarded",
        columns="""
            destination LowCardinality(String),
            trace_id String,
            first_seen Int64,
            hour UInt32 DEFAULT intDiv(first_seen, 3600000000000),
            span_ids Array(String) CODEC(ZSTD(1)),
            placeholder_ids Array(String)
        """,
        partition_by="intDiv(inserted_at, 604800000000000)",
        order_by="destination, hour, trace_id",
        shard_by=BY_TRACE,
        retention="spans",
        settings={"index_granularity": 1024, "ttl_only_drop_parts": 1},
    ),
]
