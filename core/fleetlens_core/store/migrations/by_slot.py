"""The layout of `steps` on a server, which lets a replica read only the rows of its slots.

Queries are the same for either layout. An embedded store keeps the layout of the migration, because it never
has replicas and small granules make merges dearer. ClickHouse cannot change a table's order or granules, so
a server's table from an earlier release is read as it is, until `sort_steps_by_slot` rewrites it.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.queries.slots import SLOT
from fleetlens_core.store import Store
from fleetlens_core.store.cluster import local
from fleetlens_core.store.lookback import LOOKBACK
from fleetlens_core.store.migrations.schema import Table, Target, create_table

TABLE = "steps"
SPARE = "steps_by_slot"
"""The second table of a rewrite. It has the new layout at first, and then the rows that are still to move."""

_COPY = {"max_execution_time": 0, "min_insert_block_size_bytes": 64 * 2**20}


def sorted_by_slot(steps: Table) -> Table:
    # With the slot first, a merged part would spread each batch over 256 granules.
    return replace(
        steps,
        order_by=f"batch_id, {SLOT}, trace_id",
        settings={**steps.settings, "index_granularity": 512},
        replicated_as=SPARE,
    )


def has_earlier_layout(store: Store, target: Target) -> bool:
    # Ask every server, because this one may have just joined the cluster.
    tables = f"clusterAllReplicas('{target.cluster}', system.tables)" if target.cluster else "system.tables"
    key = store.scalar(
        f"SELECT sorting_key FROM {tables} WHERE database = {{db:String}} AND name = {{name:String}} LIMIT 1",
        {"db": target.database, "name": local(TABLE, target.cluster)},
    )
    return bool(key) and "CRC32" not in key


def rewrite(store: Store, steps: Table, target: Target, report: Callable[[str], None]) -> None:
    """Swap in an empty table, and move the rows to it a day at a time. An interrupted rewrite continues.

    Collectors may run meanwhile. Analytics and the API must not, because they would miss the unmoved rows.
    """
    table, spare = (local(name, target.cluster) for name in (TABLE, SPARE))
    if has_earlier_layout(store, target):
        for statement in create_table(replace(sorted_by_slot(steps), name=SPARE), target, like=table):
            store.command(statement)
        store.command(f"EXCHANGE TABLES {table} AND {spare}{store.on_cluster}")
    if not store.scalar(f"EXISTS TABLE {spare}"):
        return
    if store.scalar(f"EXISTS TABLE {SPARE}"):  # on a cluster, it is dropped before the table under it
        _move_rows(store, report)
    for name in dict.fromkeys((SPARE, spare)):
        sql = f"DROP TABLE IF EXISTS {name}{store.on_cluster} SYNC"
        store.command(sql, limits={"max_table_size_to_drop": 0})


def _move_rows(store: Store, report: Callable[[str], None]) -> None:
    if not (store.embedded or store.clock.simulated):
        report(f"Waiting {LOOKBACK // SECOND} s for inserts into the old table to end.")
        time.sleep(LOOKBACK / SECOND)
    store.await_replicas(SPARE)
    day = f"intDiv(inserted_at, {DAY})"
    days = store.rows(f"SELECT {day} AS day, count() FROM {SPARE} GROUP BY day ORDER BY day", limits=_COPY)
    for number, (partition, rows) in enumerate(days, 1):
        report(f"Moving day {number} of {len(days)}: {rows:,} steps.")
        store.command(f"INSERT INTO {TABLE} SELECT * FROM {SPARE} WHERE {day} = {partition:d}", limits=_COPY)
        store.drop_partition(SPARE, partition)
