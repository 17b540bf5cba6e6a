"""Which incidents each destination was sent singly, and which were held back by a limit."""

from fleetlens_core.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="page_decisions",
        columns="""
            incident_id String,
            destination LowCardinality(String),
            sent Bool,
            flood_id String,
            severity LowCardinality(String),
            late Bool,
            limits Array(String),
            created_at Int64,
            version UInt64
        """,
        order_by="incident_id, destination",
        replacing="version",
        retention="incidents",
    ),
]
