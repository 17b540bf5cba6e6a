"""Stops, their withdrawals, and when agents were told of them."""

from fleetlens_core.store.migrations.schema import BY_TRACE, Change, Table

CHANGES: list[Change] = [
    Table(
        name="stop_events",
        columns="""
            trace_id String,
            kind LowCardinality(String),
            created_at Int64,
            author String,
            note String,
            span_ids Array(String),
            owners Map(LowCardinality(String), Array(LowCardinality(String))),
            INDEX by_insert inserted_at TYPE minmax GRANULARITY 1
        """,
        order_by="trace_id",
        shard_by=BY_TRACE,
        retention="runs",
        settings={"index_granularity": 1024},
    )
]
