"""The system prompts of recent runs, and the variants that are learned from them."""

from fleetlens_core.store.migrations.schema import BY_TRACE, FEW_MERGES, Change, Table

CHANGES: list[Change] = [
    Table(
        name="prompts",
        columns="""
            batch_id LowCardinality(String),
            id UInt64,
            trace_id String,
            text String CODEC(ZSTD(1))
        """,
        partition_by="intDiv(inserted_at, 3600000000000)",
        order_by="batch_id, id",
        shard_by=BY_TRACE,
        # The variants job drops each hour after the hot window. This retention applies if it is not running.
        retention="steps",
        settings={
            **FEW_MERGES,
            "index_granularity": 256,
            "ttl_only_drop_parts": 1,
            "non_replicated_deduplication_window": 1000,
        },
    ),
    Table(
        name="prompt_variants",
        columns="""
            agent String,
            sessions UInt64,
            templates String CODEC(ZSTD(1)),
            variants String CODEC(ZSTD(1)),
            full Bool,
            version UInt64
        """,
        order_by="agent",
        replacing="version",
        retention="runs",
        settings={"index_granularity": 16},
    ),
]
