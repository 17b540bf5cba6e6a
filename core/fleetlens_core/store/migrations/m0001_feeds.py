"""Manifests, readers' places in them, and what the fleet-wide jobs learn."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="batches",
        columns="stream LowCardinality(String), batch_id String, rows UInt64",
        order_by="stream, inserted_at",
        retention="runs",
    ),
    Table(
        name="cursors",
        columns="reader String, replicas UInt16, replica UInt16, position Int64",
        order_by="reader, replicas, replica",
        replacing="position",
        retention="runs",
    ),
    Table(
        name="learned",
        columns="topic LowCardinality(String), key String, value String",
        order_by="topic, key",
        replacing="inserted_at",
        retention="runs",
    ),
]
