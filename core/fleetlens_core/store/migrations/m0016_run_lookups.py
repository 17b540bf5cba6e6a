"""What runs are looked up by: their user, the tools that they called, and their errors."""

from fleetlens_core.store.migrations.schema import AddColumns, AddIndex, Change

CHANGES: list[Change] = [
    AddColumns(table="steps", columns=("user_id String",)),
    AddColumns(
        table="summaries",
        columns=(
            "user_id String",
            "tools Array(LowCardinality(String))",
            "errors Array(LowCardinality(String))",
        ),
    ),
    AddIndex(table="summaries", index="by_user user_id TYPE bloom_filter(0.001) GRANULARITY 8"),
]
