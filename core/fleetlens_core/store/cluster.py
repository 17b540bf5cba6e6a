"""Makes a ClickHouse cluster behave like one server: once a write has returned, every server can read it.

Feeds and the sweep depend on that. If a manifest were visible before its rows, or a verdict were on only one
replica, data would be lost without any error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fleetlens_core.store.errors import StoreError

QUERY_SETTINGS: dict[str, Any] = {
    # By default a Distributed table acknowledges rows that it has only queued.
    "distributed_foreground_insert": 1,
    # The quorum is every replica. A majority would need sequential reads, which allow only one insert
    # into a table at a time.
    "insert_quorum_parallel": 1,
    "insert_quorum_timeout": 30_000,
    "select_sequential_consistency": 0,
    # Fail, rather than answer with a shard missing or from a replica that is still catching up.
    "skip_unavailable_shards": 0,
    "fallback_to_stale_replicas_for_distributed_queries": 0,
    "max_replica_delay_for_distributed_queries": 30,
    # A subquery must see every shard, because adding a shard can leave a trace's rows on two of them.
    "distributed_product_mode": "global",
    "parallel_distributed_insert_select": 0,
    "distributed_ddl_output_mode": "throw",
    "alter_sync": 2,
}

SHARDS_QUERY = (
    "SELECT count(), any(shard_weight), min(internal_replication) FROM system.clusters"
    " WHERE cluster = {cluster:String} GROUP BY shard_num"
)


@dataclass(frozen=True)
class Cluster:
    replicas: int
    """The number of replicas in each shard."""
    slots: int
    """The sum of the shards' weights. ClickHouse sends a row to slot `sharding key % slots`."""


def describe(name: str, shards: Sequence[Sequence[int]]) -> Cluster:
    """Check and describe a cluster, given the rows of `SHARDS_QUERY`."""
    if not shards:
        raise StoreError(
            f"ClickHouse has no cluster {name!r}. Set clickhouse.cluster to one in system.clusters."
        )
    replicas, weights, internal = zip(*shards, strict=True)
    if min(replicas) != max(replicas):
        raise StoreError(
            f"The shards of cluster {name!r} have from {min(replicas)} to {max(replicas)} replicas."
            " Give each the same number, so that one quorum covers them all."
        )
    if replicas[0] > 1 and not all(internal):
        raise StoreError(f"Set internal_replication to true in every shard of cluster {name!r}.")
    return Cluster(replicas[0], sum(weights))


def on_cluster(name: str | None) -> str:
    return f" ON CLUSTER `{name}`" if name else ""


def local(table: str, cluster: str | None) -> str:
    """Return the name of the table that stores the rows. On a cluster, `table` is a Distributed table."""
    return f"{table}_local" if cluster else table
