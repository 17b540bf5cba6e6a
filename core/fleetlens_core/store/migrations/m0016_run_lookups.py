"""What runs are looked up by: their user, the tools that they called, and their errors."""

from fleetlens_core.store.migrations.schema import AddColumns, AddIndex, Change, View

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
    # The end of an id is indexed, because a redacted id ends in a hash of this length.
    AddIndex(table="summaries", index="by_user right(user_id, 17) TYPE bloom_filter(0.001) GRANULARITY 8"),
    # A view keeps the columns that `*` had when it was created.
    View(name="runs", select="SELECT * FROM summaries FINAL WHERE is_run"),
]
