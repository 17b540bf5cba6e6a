"""Which incidents each destination was sent one by one, and which were held back by a limit."""

from fleetlens_core.store.migrations.m0008_views import _INCIDENTS, _view
from fleetlens_core.store.migrations.schema import Change, Table

# A flood summary repeats the figures of its incidents, so a sum over the view would count them twice.
_NO_SUMMARY = "JSONExtract(t.impact, 'incidents', 'Nullable(UInt64)') IS NULL"

CHANGES: list[Change] = [
    Table(
        name="alert_decisions",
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
    _view("fleet_incidents", "incidents", f"t.resolution != 'withdrawn' AND {_NO_SUMMARY}", _INCIDENTS),
]
