"""What a call's price depends on, besides its model and its token counts."""

from fleetlens_core.store.migrations.schema import AddColumns, Change

CHANGES: list[Change] = [
    AddColumns(
        table="steps",
        columns=(
            "hour_cache_write_tokens Nullable(Int64)",
            "service_tier LowCardinality(String)",
            "stated_cost Nullable(Float64)",
        ),
    ),
]
