"""The kinds of change that a migration can contain, and the DDL statements for each."""

from dataclasses import dataclass, field

from fleetlens_core.store.cluster import local, on_cluster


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
    """The sharding key on a cluster. Rows that replace each other must have the same key."""
    retention: str | None = None
    """The key under `retention` in the settings. If None, rows are removed in some other way."""
    expires_from: str = "inserted_at"
    settings: dict[str, int] = field(default_factory=dict)
    replicated_as: str = ""
    """The table's name in ClickHouse Keeper, if that is not `name`."""


@dataclass(frozen=True, kw_only=True)
class View:
    name: str
    select: str


@dataclass(frozen=True, kw_only=True)
class AddColumns:
    """Rows that are already stored read each column's default."""

    table: str
    columns: tuple[str, ...]
    """Definitions, such as `received_at Int64`."""


@dataclass(frozen=True, kw_only=True)
class AddIndex:
    """A data-skipping index. Rows that are already stored are read without it until their part is merged."""

    table: str
    index: str
    """The definition, such as `by_user user_id TYPE bloom_filter GRANULARITY 8`."""


@dataclass(frozen=True, kw_only=True)
class ChangeRetention:
    """It has no statement of its own, because every start-up applies each table's retention."""

    table: str
    retention: str


Change = Table | View | AddColumns | AddIndex | ChangeRetention


@dataclass(frozen=True, kw_only=True)
class Target:
    """Where the tables are created."""

    database: str
    synced: bool
    """True if the tables must fsync their files."""
    cluster: str | None = None
    first_slots: int = 1
    """How many slots the cluster had when its first table was created."""


BY_TRACE = "halfMD5(trace_id)"
FEW_MERGES = {"merge_selector_base": 12}
"""For a table with an insert every second. Rows are rewritten half as often, with a few more parts."""

# ClickHouse syncs nothing by default: without these a power cut loses acknowledged rows, or the
# merged part that replaced them.
_DURABLE = {
    "fsync_after_insert": 1,
    "fsync_part_directory": 1,
    "min_rows_to_fsync_after_merge": 1,
}
_HOUSEKEEPING = {"materialize_ttl_recalculate_only": 1, "old_parts_lifetime": 30}


def statements(change: Change, target: Target) -> list[str]:
    everywhere = on_cluster(target.cluster)
    if isinstance(change, ChangeRetention):
        return []
    if isinstance(change, View):
        return [f"CREATE OR REPLACE VIEW {change.name}{everywhere} AS {change.select.strip()}"]
    if isinstance(change, AddColumns):
        added = ", ".join(f"ADD COLUMN IF NOT EXISTS {column}" for column in change.columns)
        # The local table goes first, so that the distributed one never offers a column that a shard lacks.
        names = dict.fromkeys((local(change.table, target.cluster), change.table))
        return [f"ALTER TABLE {name}{everywhere} {added}" for name in names]
    if isinstance(change, AddIndex):
        name = local(change.table, target.cluster)
        return [f"ALTER TABLE {name}{everywhere} ADD INDEX IF NOT EXISTS {change.index}"]
    return create_table(change, target)


def create_table(change: Table, target: Target, *, like: str = "") -> list[str]:
    """`like` names a table whose columns and indexes are used in place of the definition's."""
    everywhere, holder = on_cluster(target.cluster), local(change.name, target.cluster)
    inserted_at = "inserted_at Int64 DEFAULT toUnixTimestamp64Nano(now64(9)) CODEC(Delta, ZSTD(1))"
    columns = f"AS {target.database}.{like}" if like else f"({inserted_at}, {change.columns.strip()})"
    partition = f" PARTITION BY {change.partition_by}" if change.partition_by else ""
    settings = {**(_DURABLE if target.synced else {}), **_HOUSEKEEPING, **change.settings}
    create = (
        f"CREATE TABLE IF NOT EXISTS {holder}{everywhere} {columns}"
        f" ENGINE = {_engine(change, target)}{partition}"
        f" ORDER BY ({change.order_by})"
        f" SETTINGS {', '.join(f'{name} = {value}' for name, value in settings.items())}"
    )
    if not target.cluster:
        return [create]
    # FINAL works within a shard, so rows that replace each other must not move when a shard is added.
    key = f"{change.shard_by} % {target.first_slots}" if change.replacing else change.shard_by
    return [
        create,
        f"CREATE TABLE IF NOT EXISTS {change.name}{everywhere} AS {target.database}.{holder}"
        f" ENGINE = Distributed('{target.cluster}', '{target.database}', '{holder}', {key})",
    ]


def _engine(table: Table, target: Target) -> str:
    family, arguments = ("ReplacingMergeTree", [table.replacing]) if table.replacing else ("MergeTree", [])
    if target.cluster:
        path = f"/clickhouse/tables/{{shard}}/{target.database}/{table.replicated_as or table.name}"
        family, arguments = f"Replicated{family}", [f"'{path}'", "'{replica}'", *arguments]
    return f"{family}({', '.join(arguments)})"
