"""What a migration is made of, and its DDL."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Table:
    """Every table also gets `inserted_at`: the server's time of the insert, in nanoseconds."""

    name: str
    columns: str
    order_by: str
    partition_by: str = ""
    replacing: str | None = None
    """The version column, if a later row with the same key replaces an earlier one."""
    shard_by: str = "0"
    """What a cluster spreads the rows by. Rows that replace each other must agree on it."""
    retention: str | None = None
    """The key under `retention` in the settings. None: rows are removed some other way."""
    expires_from: str = "inserted_at"
    settings: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class View:
    name: str
    select: str


Change = Table | View | str
"""Plain text is a statement, which must be safe to repeat."""

BY_TRACE = "halfMD5(trace_id)"

# ClickHouse syncs nothing by default: without these a power cut loses acknowledged rows, or the
# merged part that replaced them.
_DURABLE = {
    "fsync_after_insert": 1,
    "fsync_part_directory": 1,
    "min_rows_to_fsync_after_merge": 1,
}
_HOUSEKEEPING = {"materialize_ttl_recalculate_only": 1, "old_parts_lifetime": 30}


def statements(change: Change, *, durable: bool) -> list[str]:
    if isinstance(change, str):
        return [change]
    if isinstance(change, View):
        return [f"CREATE OR REPLACE VIEW {change.name} AS {change.select}"]
    engine = "MergeTree" if change.replacing is None else f"ReplacingMergeTree({change.replacing})"
    partition = f" PARTITION BY {change.partition_by}" if change.partition_by else ""
    settings = {**(_DURABLE if durable else {}), **_HOUSEKEEPING, **change.settings}
    return [
        f"CREATE TABLE IF NOT EXISTS {change.name} ("
        "inserted_at Int64 DEFAULT toUnixTimestamp64Nano(now64(9)) CODEC(Delta, ZSTD(1)),"
        f" {change.columns.strip()}) ENGINE = {engine}{partition} ORDER BY ({change.order_by})"
        f" SETTINGS {', '.join(f'{name} = {value}' for name, value in settings.items())}"
    ]
