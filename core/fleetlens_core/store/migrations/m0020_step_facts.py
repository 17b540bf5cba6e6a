"""More facts of a step: what its price depends on, and where it stands in its run."""

from fleetlens_core.store.migrations.schema import AddColumns, Change

CHANGES: list[Change] = [
    AddColumns(
        table="steps",
        columns=(
            "hour_cache_write_tokens Nullable(Int64)",
            "unexplained_tokens Int64",
            "in_graph Bool",
            "service_tier LowCardinality(String)",
            "stated_cost Nullable(Float64)",
        ),
    ),
]
