"""What is needed to build runs from coding agents' log events."""

from fleetlens_core.store.migrations.schema import BY_TRACE, AddColumns, Change, Table

CHANGES: list[Change] = [
    AddColumns(
        table="steps",
        columns=(
            "logged_as LowCardinality(String)",
            "trace_source LowCardinality(String)",
            "thread String",
            "window_tokens Nullable(Int64)",
        ),
    ),
    Table(
        name="prompt_starts",
        columns="""
            session_id String,
            started_at Int64,
            trace_id String,
            span_id String,
            trace_source LowCardinality(String)
        """,
        partition_by="intDiv(inserted_at, 86400000000000)",
        order_by="session_id, started_at",
        shard_by=BY_TRACE,
        retention="steps",
        settings={"index_granularity": 256, "ttl_only_drop_parts": 1},
    ),
]
