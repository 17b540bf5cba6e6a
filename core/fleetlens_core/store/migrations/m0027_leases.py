"""Which analytics processes are alive, and which work each holds."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="leases",
        columns="""
            process String,
            replica UInt16,
            replicas UInt16,
            since Int64,
            can_lead Bool,
            can_hold_slots Bool,
            stuck Bool,
            slots Array(UInt8),
            leads Bool,
            claims UInt64,
            ever_slots Array(UInt8),
            ever_led Bool,
            ended Bool,
            version UInt64
        """,
        order_by="process",
        replacing="version",
        retention="deliveries",
    ),
]
