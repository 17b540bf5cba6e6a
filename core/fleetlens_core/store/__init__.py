"""ClickHouse access. SQL lives with the module that owns the table; every value is a bound parameter."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa

from fleetlens_core.clock import Clock
from fleetlens_core.model import Row
from fleetlens_core.settings import Settings
from fleetlens_core.store import cluster, codec, parameters
from fleetlens_core.store.connection import Connections

Values = Mapping[str, Any] | None
R = TypeVar("R", bound=Row)
T = TypeVar("T")

_IDS_PER_QUERY = 2000
# Changing or fetching a large table takes longer than an ordinary statement may.
_LENGTHY = {"max_execution_time": 3600, "distributed_ddl_task_timeout": 3600}


def in_chunks(items: Iterable[T], size: int = _IDS_PER_QUERY) -> Iterator[list[T]]:
    """Split ids into lists for one statement each."""
    everything = list(items)
    for start in range(0, len(everything), size):
        yield everything[start : start + size]


class Store:
    """Safe to share between threads. Failures are raised as `StoreError`.

    Parameters are written `{name:Type}`. `limits` are ClickHouse settings for the one statement.
    Every table has `inserted_at`, which the server fills in, or this class does on a simulated clock.
    """

    def __init__(self, settings: Settings, clock: Clock, *, temporary: bool = False) -> None:
        self.clock = clock
        self.temporary = temporary
        """True if the store is deleted when this process ends, so nothing needs saving for a restart."""
        self.embedded = settings.clickhouse.url is None
        self.writes: Counter[str] = Counter()
        """How often this object wrote to each table or stream. With the embedded engine there is no other
        writer, so a feed can tell from this that nothing is new, without running a query."""
        self.on_cluster = cluster.on_cluster(settings.clickhouse.cluster)
        """What follows a name in DDL."""
        self._clickhouse = settings.clickhouse
        self._connections = Connections(settings)

    def close(self) -> None:
        self._connections.close()

    def now(self) -> int:
        """The time by the clock that stamps `inserted_at`."""
        if self.embedded or self.clock.simulated:
            return self.clock.now()
        return int(self.scalar("SELECT toUnixTimestamp64Nano(now64(9))"))

    def insert_time(self) -> str:
        """An SQL expression for `inserted_at`, for `INSERT ... SELECT`."""
        return f"toInt64({self.clock.now()})" if self.clock.simulated else "toUnixTimestamp64Nano(now64(9))"

    def command(self, sql: str, values: Values = None, limits: Values = None) -> None:
        with self._connections.borrow() as client:
            # `client.command` always puts parameters in the URL, where proxies allow about 8 kB. This moves
            # them to the body when they pass 4 kB, as the queries below do.
            client.raw_query(*self._bound(sql, values), settings=dict(limits or {}))

    def rows(self, sql: str, values: Values = None, limits: Values = None) -> list[tuple[Any, ...]]:
        with self._connections.borrow() as client:
            result = client.query(*self._bound(sql, values), settings=dict(limits or {}))
            return [tuple(row) for row in result.result_rows]

    def scalar(self, sql: str, values: Values = None, limits: Values = None) -> Any:
        """The first value of the first row, or None."""
        rows = self.rows(sql, values, limits)
        return rows[0][0] if rows else None

    def arrow(self, sql: str, values: Values = None, limits: Values = None) -> pa.Table:
        with self._connections.borrow() as client:
            return client.query_arrow(*self._bound(sql, values), settings=dict(limits or {}))

    def frame(self, sql: str, values: Values = None, limits: Values = None) -> pl.DataFrame:
        return pl.DataFrame(self.arrow(sql, values, limits))

    def select(
        self, row_type: type[R], clauses: str, values: Values = None, limits: Values = None
    ) -> list[R]:
        """Read whole rows. `clauses` starts at `FROM`."""
        sql = f"SELECT {codec.projection(row_type)} {clauses}"
        with self._connections.borrow() as client:
            lines = client.raw_query(*self._bound(sql, values), dict(limits or {}), fmt="RawBLOB")
        return codec.decode(row_type, lines)

    def insert(self, table: str, rows: Sequence[Row], token: str | None = None) -> None:
        """Durable on return. A repeat with the same `token` is skipped where the table deduplicates."""
        if not rows:
            return
        lines = codec.encode(rows, self.clock.now() if self.clock.simulated else None)
        try:
            with self._connections.borrow() as client:
                client.raw_insert(table, insert_block=lines, settings=self._once(token), fmt="JSONEachRow")
        finally:  # an insert that reports a failure may still have been applied
            self.writes[table] += 1

    def insert_arrow(self, table: str, rows: pa.Table, token: str | None = None) -> None:
        """As `insert`, for columns matched by name."""
        if not rows.num_rows:
            return
        if self.clock.simulated:
            rows = rows.append_column("inserted_at", pa.repeat(self.clock.now(), rows.num_rows))
        with self._connections.borrow() as client:
            client.insert_arrow(table, _with_distinct_dictionaries(rows), settings=self._once(token))

    def await_replicas(self, *tables: str) -> None:
        """Make every replica of these tables agree, even about inserts that failed part way."""
        for table in tables if self.on_cluster else ():
            name = f"{self._clickhouse.database}.{cluster.local(table, self._clickhouse.cluster)}"
            self.command(f"SYSTEM SYNC REPLICA{self.on_cluster} {name} LIGHTWEIGHT")

    def drop_partition(self, table: str, partition: int) -> None:
        sql = f"ALTER TABLE {self._holder(table)} DROP PARTITION {partition:d}"
        self.command(sql, limits={"max_partition_size_to_drop": 0})

    def delete(
        self, table: str, condition: str, values: Values, among: tuple[str, str] | None = None
    ) -> None:
        """Delete the rows that meet `condition` and, given `among`, whose column is in that subquery."""
        values = dict(values or {})
        whole = f"{condition} AND {among[0]} IN {among[1]}" if among else condition
        self.await_replicas(table)
        if not self.rows(f"SELECT 1 FROM {table} WHERE {whole} LIMIT 1", values, _LENGTHY):
            return
        delete = f"DELETE FROM {self._holder(table)} WHERE"
        if among and self.on_cluster:
            # Each replica would run a subquery for itself, at its own time, so it is given the answer.
            keys = self.rows(f"SELECT DISTINCT {among[0]} FROM {table} WHERE {whole}", values, _LENGTHY)
            # A mutation's text is kept in Keeper, which limits its size too.
            for chunk in parameters.split_by_bytes([key for (key,) in keys]):
                sql = f"{delete} {condition} AND {among[0]} IN {{among:Array(String)}}"
                self.command(sql, {**values, "among": chunk}, _LENGTHY)
        else:
            self.command(f"{delete} {whole}", values, {**_LENGTHY, "allow_nondeterministic_mutations": 1})
        # DELETE only hides the rows. This rewrites the parts, in the background.
        self.command(f"ALTER TABLE {self._holder(table)} APPLY DELETED MASK", None, {"mutations_sync": 0})

    def _bound(self, sql: str, values: Values) -> tuple[str, dict[str, Any]]:
        return (sql, dict(values or {})) if self.embedded else parameters.fit(sql, values or {})

    def _holder(self, table: str) -> str:
        return cluster.local(table, self._clickhouse.cluster) + self.on_cluster

    def _once(self, token: str | None) -> dict[str, Any]:
        if not token:
            return {}
        # With another number of shards, a shard's share of a repeat is not the share that it already has.
        layout = self._connections.cluster
        return {"insert_deduplication_token": f"{token}/{layout.slots}" if layout else token}


def _with_distinct_dictionaries(rows: pa.Table) -> pa.Table:
    """Arrow lets a dictionary hold a value twice, as it may after redaction. That crashes ClickHouse 25.8."""
    for at, field in enumerate(rows.schema):
        if pa.types.is_dictionary(field.type):
            column = rows.column(at).combine_chunks()
            distinct = column.dictionary.dictionary_encode()
            if len(distinct.dictionary) < len(column.dictionary):
                rows = rows.set_column(at, field.name, distinct.take(column.indices))
    return rows
