"""Whose data a row holds, the limits of the caller who acted, and the log of actions."""

from fleetlens_core.store.migrations.schema import AddColumns, Change, Table, View

_VALUES = "Map(LowCardinality(String), Array(LowCardinality(String)))"
_OWNERS, _WITHIN = f"owners {_VALUES}", f"within {_VALUES}"

CHANGES: list[Change] = [
    AddColumns(table="summaries", columns=(_OWNERS,)),
    View(name="runs", select="SELECT * FROM summaries FINAL WHERE is_run"),
    AddColumns(table="findings", columns=(_OWNERS,)),
    AddColumns(table="incident_findings", columns=(_OWNERS,)),
    AddColumns(table="incidents", columns=(_OWNERS, f"known_owners {_VALUES}", f"ended_within {_VALUES}")),
    AddColumns(table="prompt_variants", columns=(_OWNERS,)),
    AddColumns(table="incident_actions", columns=(_WITHIN,)),
    AddColumns(table="silences", columns=(_WITHIN,)),
    AddColumns(table="scores", columns=(_WITHIN,)),
    AddColumns(table="erasures", columns=(_WITHIN, "skipped UInt64")),
    Table(
        name="action_log",
        columns=f"""
            id String,
            created_at Int64,
            author String,
            action LowCardinality(String),
            path String,
            {_WITHIN}
        """,
        order_by="created_at, id",
        replacing="inserted_at",
        retention="runs",
    ),
]
