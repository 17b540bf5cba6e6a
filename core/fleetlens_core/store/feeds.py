"""How one stage learns what another has written.

A writer tags its rows with a batch id, inserts them, and then publishes a manifest. A reader takes
the manifests that it has not seen. There is no arrival order to rely on, so a reader looks back
further than any insert can take, and after a restart it reads that stretch again.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.metrics import LAG
from fleetlens_core.model import Row
from fleetlens_core.store import Store
from fleetlens_core.store.connection import STATEMENT_SECONDS

LOOKBACK = 2 * STATEMENT_SECONDS * SECOND
_SAVE_EVERY = 30 * SECOND
_MOST_BATCHES = 500

TRACKER = "tracker"
"""The reader that turns steps into summaries. The sweep waits for it."""


class Stream(StrEnum):
    SPANS = "spans"
    """Rows in `hot_spans`, `steps`, `scores` and `notes`."""
    RUNS = "runs"
    """Rows in `summaries`."""
    FINDINGS = "findings"
    """Rows in `findings` and `pins`."""
    VERDICTS = "verdicts"
    """Rows in `verdicts`."""


_TABLES = {
    Stream.SPANS: ("steps", "scores", "notes"),
    Stream.RUNS: ("summaries",),
    Stream.FINDINGS: ("findings", "pins"),
    Stream.VERDICTS: ("verdicts",),
}
_READERS: WeakKeyDictionary[Store, dict[str, Stream]] = WeakKeyDictionary()
"""The stream of each reader in this process."""


class _ManifestRow(Row, kw_only=True):
    stream: Stream
    batch_id: str
    rows: int


class _Cursor(Row, kw_only=True):
    reader: str
    replicas: int
    replica: int
    position: int


@dataclass(frozen=True)
class Manifest:
    batch_id: str
    rows: int
    published_at: int


class Batches(list[Manifest]):
    """What one poll of a feed returned, oldest first."""

    @property
    def ids(self) -> list[str]:
        return [manifest.batch_id for manifest in self]


def _counter(stream: Stream) -> str:
    """The stream's key in `Store.writes`. Some streams have the name of a table."""
    return f"stream {stream.value}"


def new_batch_id(now: int) -> str:
    """Unique without coordination, and ordered by time so that recent batches lie together."""
    return f"{now:016x}{secrets.token_hex(6)}"


def batch_floor(instant: int) -> str:
    """Sorts before every batch id made at or after `instant`."""
    return f"{max(instant, 0):016x}"


def publish(store: Store, batch_id: str, rows: Mapping[Stream, int]) -> None:
    """Announce a batch whose rows are all in. Streams with no rows are left out."""
    manifests = [_ManifestRow(stream=s, batch_id=batch_id, rows=count) for s, count in rows.items() if count]
    store.insert("batches", manifests)
    store.writes.update(_counter(manifest.stream) for manifest in manifests)


def write_batch(store: Store, stream: Stream, table: str, rows: Sequence[Row]) -> None:
    """Tag rows with a new batch id, insert them and publish them."""
    batch_id = new_batch_id(store.clock.now())
    for row in rows:
        setattr(row, "batch_id", batch_id)  # noqa: B010 - only the row types of streams have it
    store.insert(table, rows)
    publish(store, batch_id, {stream: len(rows)})


def publish_stranded(store: Store, stream: Stream, table: str, since: int) -> None:
    """Announce the batches that a crash left between their insert and their manifest."""
    store.await_replicas(table)  # on a cluster, a failed insert may have reached only one
    values = {"floor": batch_floor(since - LOOKBACK), "after": since - 2 * LOOKBACK, "stream": stream.value}
    written = store.rows(
        f"SELECT batch_id, count() FROM {table} WHERE batch_id >= {{floor:String}} GROUP BY batch_id", values
    )
    announced = store.rows(
        "SELECT batch_id FROM batches WHERE stream = {stream:String} AND inserted_at > {after:Int64}", values
    )
    known = {batch_id for (batch_id,) in announced}
    for batch_id, rows in written:
        if batch_id not in known:
            publish(store, batch_id, {stream: rows})


def publish_lost(store: Store, stream: Stream, since: int) -> None:
    """Announce again the batches inserted after `since` whose manifests were lost with a damaged part."""
    written = " UNION ALL ".join(
        f"SELECT toString(batch_id) AS id FROM {table} WHERE inserted_at > {{after:Int64}}"
        for table in _TABLES[stream]
    )
    store.command(
        "INSERT INTO batches (stream, batch_id, rows, inserted_at)"
        f" SELECT {{stream:String}}, id, count(), {store.insert_time()} FROM ({written})"
        " WHERE id NOT IN (SELECT batch_id FROM batches WHERE stream = {stream:String}) GROUP BY id",
        {"stream": stream.value, "after": since - 2 * LOOKBACK},
        {"max_execution_time": 600},
    )
    store.writes[_counter(stream)] += 1


def progress(store: Store, reader: str) -> int:
    """The time up to which a reader has handled every trace, however its replicas were divided."""
    return _progress(store, [reader])[reader]


def read_until(store: Store) -> dict[str, int]:
    """For each stream, the progress of the slowest of the readers that this process has."""
    readers = dict(_READERS.get(store, {}))
    positions = _progress(store, list(readers))
    return {
        stream.value: min(positions[reader] for reader in readers if readers[reader] is stream)
        for stream in set(readers.values())
    }


def _progress(store: Store, readers: list[str]) -> dict[str, int]:
    layouts: dict[tuple[str, int], list[int]] = defaultdict(list)
    for reader, replicas, position in store.rows(
        "SELECT reader, replicas, max(position) FROM cursors WHERE reader IN {readers:Array(String)}"
        " GROUP BY reader, replicas, replica",
        {"readers": readers},
    ):
        layouts[reader, replicas].append(position)
    reached = dict.fromkeys(readers, 0)
    for (reader, replicas), positions in layouts.items():
        if len(positions) == replicas:
            reached[reader] = max(reached[reader], min(positions))
    return reached


class Feed:
    """One reader's place in a stream. Delivery is at least once: `poll`, do the work, then `commit`."""

    def __init__(
        self, store: Store, stream: Stream, reader: str, replica: int = 0, replicas: int = 1
    ) -> None:
        self._store = store
        self._stream = stream
        self._cursor = _Cursor(reader=reader, replica=replica, replicas=replicas, position=-1)
        self._seen: set[Manifest] = set()
        self._polled = Batches()
        self._reached = 0
        self._saved_at = store.clock.now() - _SAVE_EVERY
        self._unsaved = False
        self._publications_polled = self._publications_done = -1
        self.behind = False
        """Whether the last poll left manifests for the next."""
        self.waiting_since: int | None = None
        """When the oldest of those batches was begun. For spans, that is when a collector received it."""
        self._unhandled_since: int | None = None
        """When the oldest manifest that is known and not committed was published, by this process's clock."""
        self._next_unhandled_since: int | None = None
        self._looked_at = store.clock.now()
        _READERS.setdefault(store, {})[reader] = stream
        LAG.labels(reader).set_function(self._lag)

    @property
    def reached(self) -> int:
        """The store's time up to which the last poll has read."""
        return self._reached

    def poll(self, most_rows: int = 50_000) -> Batches:
        """The oldest uncommitted manifests, for about `most_rows` rows and at least one batch."""
        if self._cursor.position < 0:
            self._cursor.position = self._resume()
        now = self._store.now()
        self._publications_polled = self._store.writes[_counter(self._stream)]
        idle = self._store.embedded and self._publications_polled == self._publications_done
        waiting = [] if idle else self._unseen()
        self._polled, rows = Batches(), 0
        for manifest in waiting[:_MOST_BATCHES]:
            if self._polled and rows + manifest.rows > most_rows:
                break
            self._polled.append(manifest)
            rows += manifest.rows
        left = waiting[len(self._polled) :]
        self.behind = bool(left)
        self.waiting_since = int(min(each.batch_id for each in left)[:16], 16) if left else None
        self._reached = self._polled[-1].published_at if self.behind else now
        self._looked_at = self._store.clock.now()
        offset = 0 if self._store.embedded else self._looked_at - now
        self._unhandled_since = waiting[0].published_at + offset if waiting else None
        self._next_unhandled_since = left[0].published_at + offset if left else None
        return self._polled

    def start_now_if_new(self) -> None:
        """Before the first poll: let a reader with no saved place skip the history."""
        if not self._resume():
            self._cursor.position = self._store.now()
            self._store.insert("cursors", [self._cursor])

    def commit(self, *, durable_until: int | None = None) -> None:
        """Mark the last poll as handled.

        A reader that still holds some of the work only in memory gives the publication time of the
        oldest such manifest as `durable_until`, and a restart goes back to there.
        """
        cursor = self._cursor
        cursor.position = max(cursor.position, self._reached)
        self._seen = {m for m in (*self._seen, *self._polled) if m.published_at > cursor.position - LOOKBACK}
        self._publications_done = -1 if self.behind else self._publications_polled
        self._unhandled_since = self._next_unhandled_since
        now = self._store.clock.now()
        self._unsaved = self._unsaved or bool(self._seen or self._polled)
        # The tracker's place is also its sign of life. The others only need theirs not to expire.
        wanted = self._unsaved or cursor.reader == TRACKER or now - self._saved_at >= DAY
        if wanted and now - self._saved_at >= _SAVE_EVERY:
            position = cursor.position if durable_until is None else min(cursor.position, durable_until)
            self._store.insert("cursors", [replace(cursor, position=position)])
            self._saved_at, self._unsaved = now, bool(self._seen) or position < cursor.position

    def _lag(self) -> float:
        """Called at each scrape. A reader that found no work may have missed some since it last looked."""
        store = self._store
        if store.embedded and store.writes[_counter(self._stream)] == self._publications_done:
            return 0
        return max(0, store.clock.now() - (self._unhandled_since or self._looked_at)) / SECOND

    def _resume(self) -> int:
        cursor = self._cursor
        own = self._store.scalar(
            "SELECT max(position) FROM cursors WHERE reader = {reader:String}"
            " AND replicas = {replicas:UInt16} AND replica = {replica:UInt16}",
            {"reader": cursor.reader, "replicas": cursor.replicas, "replica": cursor.replica},
        )
        return max(int(own), progress(self._store, cursor.reader))

    def _unseen(self) -> list[Manifest]:
        rows = self._store.rows(
            "SELECT DISTINCT batch_id, rows, inserted_at FROM batches"
            " WHERE stream = {stream:String} AND inserted_at > {after:Int64}"
            " ORDER BY inserted_at, batch_id LIMIT {limit:UInt64}",
            {
                "stream": self._stream.value,
                "after": self._cursor.position - LOOKBACK,
                "limit": len(self._seen) + _MOST_BATCHES + 1,
            },
        )
        return [manifest for row in rows if (manifest := Manifest(*row)) not in self._seen]


class TableFeed:
    """Tells a job that small tables have changed. Use it like a `Feed`: `poll`, read them, then `commit`."""

    def __init__(self, store: Store, *tables: str) -> None:
        self._store = store
        self._tables = tables
        self._polled: object = None
        self._committed: object = None

    def poll(self) -> bool:
        """Return True if a table has changed since the last commit, or if there has been no commit yet."""
        if self._store.embedded:
            self._polled = [self._store.writes[table] for table in self._tables]
        else:
            selects = (f"SELECT '{table}', count(), max(inserted_at) FROM {table}" for table in self._tables)
            self._polled = sorted(self._store.rows(" UNION ALL ".join(selects)))
        return self._polled != self._committed

    def commit(self) -> None:
        self._committed = self._polled
