"""What a judge adds to its scores, and the record of the calls to judges."""

from fleetlens_core.store.migrations.schema import AddColumns, Change, Table

CHANGES: list[Change] = [
    AddColumns(table="scores", columns=("reason String", "chance Nullable(Float64)", "grader UInt32")),
    # This table names no trace. So erasing a trace neither frees a judge's budget nor hides a cost.
    Table(
        name="judge_calls",
        columns="""
            id String,
            judge LowCardinality(String),
            grader UInt32,
            started_at Int64,
            ended_at Int64,
            result LowCardinality(String),
            error String,
            input_tokens Nullable(Int64),
            output_tokens Nullable(Int64),
            cost_usd Nullable(Float64),
            version UInt8
        """,
        partition_by="intDiv(started_at, 604800000000000)",
        order_by="judge, started_at, id",
        replacing="version",
        retention="runs",
    ),
]
