"""Lets a pin be undone, and keeps it as long as its run."""

from fleetlens_core.store.migrations.schema import AddColumns, Change, ChangeRetention

CHANGES: list[Change] = [
    AddColumns(table="pins", columns=("revision UInt32", "withdrawn Bool")),
    ChangeRetention(table="pins", retention="runs"),
]
