"""Requests to erase, and how far each has got."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="erasures",
        columns="""
            id String,
            target LowCardinality(String),
            value String,
            requested_at Int64,
            searched_until Int64,
            due_at Nullable(Int64),
            done_at Nullable(Int64),
            traces UInt64,
            version UInt64
        """,
        order_by="id",
        replacing="version",
        retention="runs",
    ),
]
