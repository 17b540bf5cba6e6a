"""What Fleetlens knows of its own faults: damaged data, and stalled jobs."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="damage",
        columns="""
            id String,
            place LowCardinality(String),
            file String,
            partition String,
            problem String,
            rows Nullable(UInt64),
            found_at Int64,
            read_until Map(String, Int64),
            repaired Bool,
            rebuilt_traces UInt64,
            lost_traces UInt64,
            version UInt64
        """,
        order_by="id",
        replacing="version",
    ),
    Table(
        name="process_health",
        columns="process String, stalls String",
        order_by="process",
        replacing="inserted_at",
        retention="deliveries",
    ),
]
