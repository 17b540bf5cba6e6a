"""ClickHouse's own system tables, and the statements that check and detach a data part.

ClickHouse stores a table as a set of parts. Each part is a folder of files that never change.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fleetlens_core.store import Store
from fleetlens_core.store.migrations import tables

MIGRATIONS_TABLE = "schema_migrations"

_MAX_PARTS = 100_000
_LARGE_PART_BYTES = 100_000_000
_CHECK_SETTINGS = {"check_query_single_value_result": 1, "max_execution_time": 1800}


class Part(NamedTuple):
    table: str
    name: str
    partition: str
    rows: int | None
    """None for a detached part."""
    modified_at: int
    """In seconds since the epoch."""

    @property
    def id(self) -> str:
        """Includes the time, because ClickHouse reuses a name once the part that had it is gone."""
        return f"{self.table}/{self.name}/{self.modified_at}"


def _own_tables() -> list[str]:
    """The database may also hold tables that do not belong to Fleetlens. They must be left alone."""
    return [MIGRATIONS_TABLE, *(table.name for table in tables())]


def active_parts(store: Store, *, large: bool | None = None) -> list[Part]:
    """Return the parts of Fleetlens's tables that are not replicated: large parts, small parts, or all.

    Parts that hold whole spans come last, because they are most of the bytes and no alert depends on them.
    """
    size = "true" if large is None else f"bytes_on_disk {'>=' if large else '<'} {_LARGE_PART_BYTES}"
    rows = store.rows(
        "SELECT table, name, partition_id, rows, toUnixTimestamp(modification_time) FROM system.parts"
        f" WHERE database = currentDatabase() AND active AND rows > 0 AND {size}"
        " AND engine IN ('MergeTree', 'ReplacingMergeTree') AND table IN {tables:Array(String)}"
        f" ORDER BY table IN ('spans', 'hot_spans'), bytes_on_disk LIMIT {_MAX_PARTS}",
        {"tables": _own_tables()},
    )
    return [Part(*row) for row in rows]


def is_active_part(store: Store, table: str, name: str) -> bool:
    return bool(
        store.scalar(
            "SELECT count() FROM system.parts WHERE database = currentDatabase()"
            " AND table = {table:String} AND name = {name:String} AND active",
            {"table": table, "name": name},
        )
    )


def broken_parts(store: Store, cluster: str | None) -> list[Part]:
    """Return the parts of Fleetlens's tables that ClickHouse detached because it could not load them."""
    source = f"clusterAllReplicas('{cluster}', system.detached_parts)" if cluster else "system.detached_parts"
    rows = store.rows(
        "SELECT DISTINCT table, name, ifNull(partition_id, ''), toUnixTimestamp(modification_time)"
        f" FROM {source} WHERE database = currentDatabase() AND startsWith(name, 'broken') LIMIT {_MAX_PARTS}"
    )
    parts = [
        Part(table.removesuffix("_local"), name, partition, None, modified_at)
        for table, name, partition, modified_at in rows
    ]
    own_tables = _own_tables()
    return [part for part in parts if part.table in own_tables]


def count_errors(store: Store, names: Sequence[str]) -> int:
    """Add up the server's counters for those of the named errors that occurred in the last hour.

    The counters cover all of the server's clients, and its own background merges.
    """
    return int(
        store.scalar(
            "SELECT sum(value) FROM system.errors"
            " WHERE name IN {names:Array(String)} AND last_error_time > now() - INTERVAL 1 HOUR",
            {"names": list(names)},
        )
    )


# CHECK and DETACH accept no bound parameters. The names in them come from ClickHouse itself.


def matches_checksums(store: Store, part: Part) -> bool:
    return bool(int(store.scalar(f"CHECK TABLE `{part.table}` PART '{part.name}'", None, _CHECK_SETTINGS)))


def detach(store: Store, part: Part) -> None:
    store.command(f"ALTER TABLE `{part.table}` DETACH PART '{part.name}'")
