"""The sessions that were ended by signing out."""

from fleetlens_core.store.migrations.schema import Change, Table

CHANGES: list[Change] = [
    Table(
        name="sign_outs",
        columns="session String, expires_at Int64",
        order_by="session",
        replacing="inserted_at",
        # Counted from the session's own end, so that no retention setting can bring a session back.
        retention="deliveries",
        expires_from="expires_at",
    ),
]
