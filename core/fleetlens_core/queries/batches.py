"""The `batches` table, which has one manifest for each published batch. `store/feeds.py` explains feeds."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from fleetlens_core.model import Row
from fleetlens_core.store import Store, Values

TABLE = "batches"


class Stream(StrEnum):
    """A sequence of batches that jobs can follow."""

    SPANS = "spans"
    """Rows in `hot_spans`, `steps`, `scores` and `notes`."""
    RUNS = "runs"
    """Rows in `summaries`."""
    FINDINGS = "findings"
    """Rows in `findings` and `pins`."""
    VERDICTS = "verdicts"
    """Rows in `verdicts`."""


_TABLES_READ = {
    Stream.SPANS: ("steps", "scores", "notes"),
    Stream.RUNS: ("summaries",),
    Stream.FINDINGS: ("findings", "pins"),
    Stream.VERDICTS: ("verdicts",),
}
"""The tables that each stream's readers read."""

_PUBLISHED_AFTER = "FROM batches WHERE stream = {stream:String} AND inserted_at > {after:Int64}"


class Manifest(NamedTuple):
    """The record that tells readers that all rows of a batch are stored."""

    batch_id: str
    rows: int
    published_at: int


class StreamActivity(NamedTuple):
    last_published_at: int
    """0 if nothing was ever published."""
    recent_rows: int


class _ManifestRow(Row, kw_only=True):
    stream: Stream
    batch_id: str
    rows: int


def insert_manifests(store: Store, batch_id: str, rows: Mapping[Stream, int]) -> None:
    store.insert(TABLE, [_ManifestRow(stream=s, batch_id=batch_id, rows=count) for s, count in rows.items()])


def manifests_after(store: Store, stream: Stream, after: int, limit: int) -> list[Manifest]:
    """Return the first `limit` manifests that were published after a time, oldest first."""
    rows = store.rows(
        f"SELECT DISTINCT batch_id, rows, inserted_at {_PUBLISHED_AFTER}"
        " ORDER BY inserted_at, batch_id LIMIT {limit:UInt64}",
        {"stream": stream.value, "after": after, "limit": limit},
    )
    return [Manifest(*row) for row in rows]


def count_manifests(store: Store, stream: Stream, after: int, until: int) -> int:
    sql = f"SELECT count() {_PUBLISHED_AFTER} AND inserted_at <= {{until:Int64}}"
    return int(store.scalar(sql, {"stream": stream.value, "after": after, "until": until}))


def batch_ids_published_after(store: Store, stream: Stream, after: int) -> set[str]:
    rows = store.rows(f"SELECT batch_id {_PUBLISHED_AFTER}", {"stream": stream.value, "after": after})
    return {batch_id for (batch_id,) in rows}


def first_publication_after(store: Store, stream: Stream, after: int, limits: Values = None) -> int | None:
    """Return the time of the first manifest that was published after `after`, or None if there is none."""
    sql = f"SELECT inserted_at {_PUBLISHED_AFTER} ORDER BY inserted_at LIMIT 1"
    published_at: int | None = store.scalar(sql, {"stream": stream.value, "after": after}, limits)
    return published_at


def stream_activity(store: Store, stream: Stream, since: int, limits: Values = None) -> StreamActivity:
    """Return when the stream last had a batch, and how many rows were published after `since`."""
    [row] = store.rows(
        "SELECT max(inserted_at), sumIf(rows, inserted_at > {since:Int64}) FROM batches"
        " WHERE stream = {stream:String}",
        {"stream": stream.value, "since": since},
        limits,
    )
    return StreamActivity(*row)


def batch_sizes(store: Store, table: str, first_batch: str) -> dict[str, int]:
    """Count a table's rows in each batch from `first_batch` on, whether or not the batch was published."""
    sql = f"SELECT batch_id, count() FROM {table} WHERE batch_id >= {{first:String}} GROUP BY batch_id"
    return dict(store.rows(sql, {"first": first_batch}))


def insert_missing_manifests(store: Store, stream: Stream, after: int) -> None:
    """Add a manifest for every batch that was inserted after a time and has none."""
    inserted = " UNION ALL ".join(
        f"SELECT toString(batch_id) AS id FROM {table} WHERE inserted_at > {{after:Int64}}"
        for table in _TABLES_READ[stream]
    )
    store.command(
        "INSERT INTO batches (stream, batch_id, rows, inserted_at)"
        f" SELECT {{stream:String}}, id, count(), {store.insert_time()} FROM ({inserted})"
        " WHERE id NOT IN (SELECT batch_id FROM batches WHERE stream = {stream:String}) GROUP BY id",
        {"stream": stream.value, "after": after},
        {"max_execution_time": 600},
    )


def table_versions(store: Store, tables: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each small table's name, row count and latest insert time. A write changes at least one."""
    selects = (f"SELECT '{table}', count(), max(inserted_at) FROM {table}" for table in tables)
    return sorted(store.rows(" UNION ALL ".join(selects)))


def truncate_loaded_tables(store: Store) -> None:
    """Empty the tables that the collector writes. This is only for a scratch store."""
    for table in ("steps", "scores", "hot_spans", TABLE):
        store.command(f"TRUNCATE TABLE {table}")
