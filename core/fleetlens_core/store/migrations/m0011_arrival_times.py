"""What tells a wrong clock from a backfill: when each span was received, and any times that were replaced."""

from fleetlens_core.store.migrations.schema import AddColumns, Change

CHANGES: list[Change] = [
    AddColumns(table="steps", columns=("sent_start Int64", "sent_end Int64", "received_at Int64")),
]
