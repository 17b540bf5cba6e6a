"""Cohort findings whose level an operator has accepted."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="acceptances",
        columns="finding_id String",
        order_by="finding_id",
        replacing="inserted_at",
        retention="findings",
    ),
]
