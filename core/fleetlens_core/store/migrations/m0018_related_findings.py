"""Lets one incident hold findings of several kinds, when they are about the same runs."""

from fleetlens_core.store.migrations.schema import AddColumns, Change

CHANGES: list[Change] = [
    AddColumns(table="incidents", columns=("kinds Array(String)", "related_causes Array(String)")),
    AddColumns(
        table="incident_findings",
        columns=(
            "kind LowCardinality(String)",
            "stage UInt8",
            "related Bool",
            "headline String",
            "release Map(LowCardinality(String), String)",
        ),
    ),
]
