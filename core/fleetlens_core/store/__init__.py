"""Access to ClickHouse, either embedded in this process or on a server.

This package knows how to run statements. The statements themselves are in `fleetlens_core.queries`.

Read `Store` below and then `feeds.py`, which is how jobs pass work to each other. `migrations/` defines the
tables. `connection.py`, `encoding.py`, `errors.py`, `cluster.py` and `backup.py` can be read when needed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa

from fleetlens_core.clock import Clock
from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners
from fleetlens_core.settings import Settings
from fleetlens_core.store import cluster, encoding
from fleetlens_core.store.connection import Connections

Values = Mapping[str, Any] | None
R = TypeVar("R", bound=Row)
T = TypeVar("T")

_IDS_PER_QUERY = 2000
# Deleting from a large table takes longer than the default time limit.
_DELETE_LIMITS = {"max_execution_time": 3600, "distributed_ddl_task_timeout": 3600}


def in_chunks(items: Iterable[T], size: int = _IDS_PER_QUERY) -> Iterator[list[T]]:
    """Split ids into lists that are each small enough for one statement."""
    everything = list(items)
    for start in range(0, len(everything), size):
        yield everything[start : start + size]


class Store:
    """Runs statements. It is safe to share between threads, and raises `StoreError` on failure.

    In SQL, a parameter is written `{name:Type}` and bound from `values`. `limits` are ClickHouse settings for
    that statement only. Every table has an `inserted_at` column. The server fills it in, except on a
    simulated clock, when this class does.
    """

    def __init__(
        self, settings: Settings, clock: Clock, *, temporary: bool = False, reply_seconds: int = 3600
    ) -> None:
        """`reply_seconds` is how long to wait for a server that has gone silent."""
        self.clock = clock
        self.temporary = temporary
        """True if the store is deleted when this process ends, so nothing needs saving for a restart."""
        self.embedded = settings.clickhouse.url is None
        self.writes: Counter[str] = Counter()
        """How often this object has written to each table or stream. The embedded engine has no other writer,
        so these counts let a feed skip its query when nothing is new. Only feeds should use them."""
        self.on_cluster = cluster.on_cluster(settings.clickhouse.cluster)
        """The ON CLUSTER clause for DDL statements. It is empty without a cluster."""
        self.within: Owners = {}
        """The limits of the caller whom this store serves. Only a `LimitedStore` has any."""
        self._clickhouse = settings.clickhouse
        self._connections = Connections(settings, reply_seconds)

    @property
    def unlimited(self) -> "Store":
        """This store without its caller's limits. Nothing that is read from it may be shown unchecked."""
        return self

    def close(self) -> None:
        self._connections.close()

    def ping(self) -> None:
        """Raise `StoreError` unless ClickHouse answers within two seconds."""
        self.scalar("SELECT 1", limits={"max_execution_time": 2})

    def now(self) -> int:
        """Return the time by the clock that sets `inserted_at`."""
        if self.embedded or self.clock.simulated:
            return self.clock.now()
        return int(self.scalar("SELECT toUnixTimestamp64Nano(now64(9))"))

    def insert_time(self) -> str:
        """Return an SQL expression for `inserted_at`, for use in `INSERT ... SELECT`."""
        return f"toInt64({self.clock.now()})" if self.clock.simulated else "toUnixTimestamp64Nano(now64(9))"

    def command(self, sql: str, values: Values = None, limits: Values = None) -> None:
        with self._connections.borrow() as client:
            # `client.command` always puts parameters in the URL, where proxies allow about 8 kB. `raw_query`
            # moves them to the body when they exceed 4 kB.
            client.raw_query(*self._bind(sql, values), settings=dict(limits or {}))

    def rows(self, sql: str, values: Values = None, limits: Values = None) -> list[tuple[Any, ...]]:
        with self._connections.borrow() as client:
            result = client.query(*self._bind(sql, values), settings=dict(limits or {}))
            return [tuple(row) for row in result.result_rows]

    def scalar(self, sql: str, values: Values = None, limits: Values = None) -> Any:
        """Return the first value of the first row, or None if there is no row."""
        rows = self.rows(sql, values, limits)
        return rows[0][0] if rows else None

    def arrow(self, sql: str, values: Values = None, limits: Values = None) -> pa.Table:
        with self._connections.borrow() as client:
            return client.query_arrow(*self._bind(sql, values), settings=dict(limits or {}))

    def frame(self, sql: str, values: Values = None, limits: Values = None) -> pl.DataFrame:
        return pl.DataFrame(self.arrow(sql, values, limits))

    def select(
        self, row_type: type[R], clauses: str, values: Values = None, limits: Values = None
    ) -> list[R]:
        """Read whole rows. `clauses` starts at `FROM`."""
        sql = f"SELECT {encoding.row_as_json(row_type)} {clauses}"
        with self._connections.borrow() as client:
            lines = client.raw_query(*self._bind(sql, values), dict(limits or {}), fmt="RawBLOB")
        return encoding.decode_rows(row_type, lines)

    def insert(self, table: str, rows: Sequence[Row], token: str | None = None) -> None:
        """Insert rows durably. If the table deduplicates, a repeat with the same `token` is skipped."""
        if not rows:
            return
        lines = encoding.encode_rows(rows, self.clock.now() if self.clock.simulated else None)
        try:
            with self._connections.borrow() as client:
                client.raw_insert(
                    table, insert_block=lines, settings=self._deduplication(token), fmt="JSONEachRow"
                )
        finally:  # an insert that reports a failure may still have been applied
            self.writes[table] += 1

    def insert_arrow(self, table: str, rows: pa.Table, token: str | None = None) -> None:
        """Like `insert`, for an Arrow table. Columns are matched by name."""
        if not rows.num_rows:
            return
        if self.clock.simulated:
            rows = rows.append_column("inserted_at", pa.repeat(self.clock.now(), rows.num_rows))
        with self._connections.borrow() as client:
            client.insert_arrow(table, _with_distinct_dictionaries(rows), settings=self._deduplication(token))

    def await_replicas(self, *tables: str) -> None:
        """Wait until all replicas of these tables have the same rows, even from inserts that failed."""
        for table in tables if self.on_cluster else ():
            name = f"{self._clickhouse.database}.{cluster.local(table, self._clickhouse.cluster)}"
            self.command(f"SYSTEM SYNC REPLICA{self.on_cluster} {name} LIGHTWEIGHT")

    def drop_partition(self, table: str, partition: int) -> None:
        sql = f"ALTER TABLE {self._ddl_name(table)} DROP PARTITION {partition:d}"
        self.command(sql, limits={"max_partition_size_to_drop": 0})

    def delete(
        self, table: str, condition: str, values: Values, among: tuple[str, str] | None = None
    ) -> None:
        """Delete the rows that meet `condition`. `among=(column, subquery)` adds `column IN subquery`."""
        values = dict(values or {})
        whole = f"{condition} AND {among[0]} IN {among[1]}" if among else condition
        self.await_replicas(table)
        if not self.rows(f"SELECT 1 FROM {table} WHERE {whole} LIMIT 1", values, _DELETE_LIMITS):
            return
        delete = f"DELETE FROM {self._ddl_name(table)} WHERE"
        if among and self.on_cluster:
            # Each replica would run the subquery at a different time, so run it once and send the result.
            keys = self.rows(f"SELECT DISTINCT {among[0]} FROM {table} WHERE {whole}", values, _DELETE_LIMITS)
            # ClickHouse Keeper stores the text of the statement, and also limits its size.
            for chunk in encoding.split_by_bytes([key for (key,) in keys]):
                sql = f"{delete} {condition} AND {among[0]} IN {{among:Array(String)}}"
                self.command(sql, {**values, "among": chunk}, _DELETE_LIMITS)
        else:
            self.command(
                f"{delete} {whole}", values, {**_DELETE_LIMITS, "allow_nondeterministic_mutations": 1}
            )
        # DELETE only hides the rows. This rewrites the parts, in the background.
        self.command(f"ALTER TABLE {self._ddl_name(table)} APPLY DELETED MASK", None, {"mutations_sync": 0})

    def _bind(self, sql: str, values: Values) -> tuple[str, dict[str, Any]]:
        return (
            (sql, dict(values or {})) if self.embedded else encoding.split_large_parameters(sql, values or {})
        )

    def _ddl_name(self, table: str) -> str:
        return cluster.local(table, self._clickhouse.cluster) + self.on_cluster

    def _deduplication(self, token: str | None) -> dict[str, Any]:
        if not token:
            return {}
        # After shards are added, a repeated insert is divided differently, so it must not be skipped.
        layout = self._connections.cluster
        return {"insert_deduplication_token": f"{token}/{layout.slots}" if layout else token}


def _with_distinct_dictionaries(rows: pa.Table) -> pa.Table:
    """Remove repeats from Arrow dictionaries. Redaction can cause them, and they crash ClickHouse 25.8."""
    for at, field in enumerate(rows.schema):
        if pa.types.is_dictionary(field.type):
            column = rows.column(at).combine_chunks()
            distinct = column.dictionary.dictionary_encode()
            if len(distinct.dictionary) < len(column.dictionary):
                rows = rows.set_column(at, field.name, distinct.take(column.indices))
    return rows
