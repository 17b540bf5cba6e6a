"""What lets a replica take over a slot without reading its latest batches again."""

from fleetlens_core.store.migrations.schema import AddColumns, Change

CHANGES: list[Change] = [
    AddColumns(table="cursors", columns=("handled_after Int64", "handled_until Int64", "handled UInt64")),
]
