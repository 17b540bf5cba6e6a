"""Feeds: how one job learns which rows another job has written.

A writer tags its rows with a batch id, inserts them, and then publishes a manifest for the batch. A reader
polls for manifests that it has not seen, and saves its position in a cursor.

Manifests do not become visible in the order of their timestamps, because an insert takes time. So each poll
also looks at the `LOOKBACK` before the reader's position. After a restart, the reader may get the batches of
that period again, so handling a batch twice must be harmless.

A reader has a position in each slot. A replica that takes over slots continues from the slowest of them.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from fleetlens_core.batch_ids import new_batch_id as new_batch_id
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.metrics import LAG
from fleetlens_core.model import Row
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.queries import batches
from fleetlens_core.queries.batches import Manifest as Manifest
from fleetlens_core.queries.batches import Stream as Stream
from fleetlens_core.queries.cursors import (
    NO_CHECKPOINT,
    Checkpoint,
    read_checkpoints,
    read_positions,
    save_position,
)
from fleetlens_core.store import Store
from fleetlens_core.store.lookback import LOOKBACK as LOOKBACK
from fleetlens_core.store.lookback import USUAL_DELAY, Lookback

MAX_BATCHES_PER_POLL = 500
TRACKER = "tracker"
"""The name of the reader that turns steps into summaries. The sweep waits for this reader."""

_SAVE_EVERY = 30 * SECOND
_SAVE_SHARE_EVERY = 10 * SECOND  # whoever takes over a share of the slots repeats what was not saved
_READERS: WeakKeyDictionary[Store, dict[str, Stream]] = WeakKeyDictionary()
"""The stream that each reader in this process follows."""


class Batches(list[Manifest]):
    """What one poll of a feed returned, oldest first."""

    @property
    def ids(self) -> list[str]:
        return [manifest.batch_id for manifest in self]


def batch_floor(instant: int) -> str:
    """Return a string that sorts before every batch id made at or after `instant`."""
    return f"{max(instant, 0):016x}"


def publish(store: Store, batch_id: str, rows: Mapping[Stream, int]) -> None:
    """Publish a batch after all its rows are inserted. Streams with no rows are left out."""
    counts = {stream: count for stream, count in rows.items() if count}
    batches.insert_manifests(store, batch_id, counts)
    store.writes.update(_writes_key(stream) for stream in counts)


def write_batch(store: Store, stream: Stream, table: str, rows: Sequence[Row]) -> None:
    """Tag rows with a new batch id, insert them and publish them."""
    batch_id = new_batch_id(store.clock.now())
    for row in rows:
        setattr(row, "batch_id", batch_id)  # noqa: B010 - the base class Row has no batch_id
    store.insert(table, rows)
    publish(store, batch_id, {stream: len(rows)})


def publish_after_crash(store: Store, stream: Stream, table: str, since: int) -> None:
    """Publish the table's batches that were inserted after `since` by a writer that then failed."""
    store.await_replicas(table)  # on a cluster, a failed insert may have reached only one replica
    inserted = batches.batch_sizes(store, table, batch_floor(since - LOOKBACK))
    published = batches.batch_ids_published_after(store, stream, since - 2 * LOOKBACK)
    for batch_id, rows in inserted.items():
        if batch_id not in published:
            publish(store, batch_id, {stream: rows})


def publish_lost(store: Store, stream: Stream, since: int) -> None:
    """Publish again the batches inserted after `since` whose manifests were lost to disk damage."""
    batches.insert_missing_manifests(store, stream, since - 2 * LOOKBACK)
    store.writes[_writes_key(stream)] += 1


def progress(store: Store, reader: str, slots: Slots = ALL_SLOTS) -> int:
    """Return the time up to which a reader has handled the batches in the slowest of these slots."""
    positions = read_positions(store, [reader])[reader]
    return min((positions[slot] for slot in slots), default=0)


def read_until(store: Store, *others: Store) -> dict[str, int]:
    """Return, for each stream, the progress of its slowest reader among those that use these stores."""
    readers = {
        name: stream for each in (store, *others) for name, stream in _READERS.get(each, {}).copy().items()
    }
    positions = read_positions(store, list(readers))
    return {
        stream.value: min(min(positions[reader]) for reader in readers if readers[reader] is stream)
        for stream in set(readers.values())
    }


def _writes_key(stream: Stream) -> str:
    """Return the stream's key in `Store.writes`. It has a prefix because a table may have the same name."""
    return f"stream {stream.value}"


class Feed:
    """One reader's position in a stream. Call `poll`, do the work, then call `commit`.

    Delivery is at least once: `poll` returns the same batches again until they are committed.
    """

    def __init__(
        self,
        store: Store,
        stream: Stream,
        reader: str,
        slots: Slots = ALL_SLOTS,
        *,
        renamed_from: str = "",
    ) -> None:
        """A reader with no saved position continues from the position of the reader `renamed_from`."""
        self.behind = False
        """True if the last poll left some batches for the next poll."""
        self.waiting_since: int | None = None
        """When the oldest of those batches was started. For spans, that is when a collector received them."""
        self.reached = 0
        """The time, by the store's clock, up to which the last poll has read."""

        self._store = store
        self._stream = stream
        self._renamed_from = renamed_from
        self._reader = reader
        self._slots = slots
        self._position = -1
        self._polled = Batches()
        self._seen = Lookback(store, stream)
        self._is_share = slots != ALL_SLOTS
        self._deliveries: list[tuple[int, int]] = []
        """For each recent poll of a share: the position after it, and the time of its oldest batch."""
        self._held: set[int] = set()
        self._saved_at = store.clock.now() - _SAVE_EVERY
        self._unsaved = False
        # The stream's count in `Store.writes` at the last poll, and at the last commit that left no work.
        self._writes_polled = self._writes_handled = -1

        # These are for the lag metric, and go by this process's clock.
        self._polled_at = store.clock.now()
        self._oldest_uncommitted: int | None = None
        """When the oldest manifest that is known but not committed was published."""
        self._oldest_left_over: int | None = None
        """When the oldest manifest that did not fit in the last poll was published."""
        _READERS.setdefault(store, {})[reader] = stream
        LAG.labels(reader).set_function(self._lag_seconds)

    def poll(self, max_rows: int = 50_000) -> Batches:
        """Return the oldest uncommitted batches, with up to about `max_rows` rows in this feed's slots.

        A larger batch comes alone.
        """
        if self._position < 0:
            self._resume()
        now = self._store.now()
        self._writes_polled = self._store.writes[_writes_key(self._stream)]
        idle = self._store.embedded and self._writes_polled == self._writes_handled
        waiting = [] if idle else self._seen.unseen(self._position, MAX_BATCHES_PER_POLL + 1)
        self._polled, rows, share = Batches(), 0, self._slots.fraction
        for manifest in waiting[:MAX_BATCHES_PER_POLL]:
            if self._polled and (rows + manifest.rows) * share > max_rows:
                break
            self._polled.append(manifest)
            rows += manifest.rows
        left_over = waiting[len(self._polled) :]
        self.behind = bool(left_over)
        self.waiting_since = int(min(each.batch_id for each in left_over)[:16], 16) if left_over else None
        self.reached = self._polled[-1].published_at if self.behind else now
        self._polled_at = self._store.clock.now()
        clock_offset = 0 if self._store.embedded else self._polled_at - now
        self._oldest_uncommitted = waiting[0].published_at + clock_offset if waiting else None
        self._oldest_left_over = left_over[0].published_at + clock_offset if left_over else None
        return self._polled

    def start_now_if_new(self) -> None:
        """Skip the stream's history if this reader has no saved position. Call this before the first poll."""
        saved = read_positions(self._store, [self._reader])[self._reader]
        if new := Slots(slot for slot in self._slots if not saved[slot]):
            # If another replica has started, the reader is not new, and these slots start where it is.
            start = min(filter(None, saved), default=0) or self._store.now()
            save_position(self._store, self._reader, new, start)

    def hold(self, published_at: int) -> None:
        """Make sure that a restart within `LOOKBACK` of a batch gets it again, although it is committed."""
        if self._is_share:
            self._held.add(published_at)

    def commit(self, *, durable_until: int | None = None) -> None:
        """Mark the batches of the last poll as handled.

        If some of the reader's work is still only in memory, pass the publication time of the oldest batch
        concerned as `durable_until`. After a restart, the reader continues from that time.
        """
        self._position = max(self._position, self.reached)
        self._seen.add(self._polled, self._position)
        if self._is_share and self._polled:
            self._deliveries.append((self._position, self._polled[0].published_at))
        self._writes_handled = -1 if self.behind else self._writes_polled
        self._oldest_uncommitted = self._oldest_left_over
        now = self._store.clock.now()
        self._unsaved = self._unsaved or bool(self._seen or self._polled)
        self._polled = Batches()
        # The sweep waits for the tracker and for other replicas' readers, so they save even when idle.
        # Other idle readers save once a day, so that their cursor does not expire.
        if self._unsaved:
            wait = _SAVE_SHARE_EVERY if self._is_share else _SAVE_EVERY
        else:
            wait = _SAVE_EVERY if self._is_share or self._reader == TRACKER else DAY
        if now - self._saved_at >= wait:
            position = self._position if durable_until is None else min(self._position, durable_until)
            checkpoint = self._checkpoint(position) if self._is_share else NO_CHECKPOINT
            save_position(self._store, self._reader, self._slots, position, checkpoint)
            self._saved_at, self._unsaved = now, bool(self._seen) or position < self._position

    def _checkpoint(self, durable_until: int) -> Checkpoint:
        """Describe the batches that whoever takes over these slots need not read again."""
        after = self._position - LOOKBACK
        # A late batch is older than `durable_until`, but is no more durable than the others of its poll.
        self._deliveries = [each for each in self._deliveries if each[0] >= min(after, durable_until)]
        undone = [oldest for position, oldest in self._deliveries if position >= durable_until]
        self._held = {published_at for published_at in self._held if published_at > after}
        first_undone = min(durable_until, self._position - USUAL_DELAY, *undone, *self._held)
        return self._seen.checkpoint(after, first_undone - 1)

    def _lag_seconds(self) -> float:
        """Called at each metrics scrape. With no known work, lag is the time since the last poll."""
        store = self._store
        if store.embedded and store.writes[_writes_key(self._stream)] == self._writes_handled:
            return 0
        return max(0, store.clock.now() - (self._oldest_uncommitted or self._polled_at)) / SECOND

    def _resume(self) -> None:
        """Continue from the saved position of the slowest of this feed's slots."""
        saved = read_positions(self._store, [self._reader, self._renamed_from])
        own, former = saved[self._reader], saved[self._renamed_from]
        positions = {slot: own[slot] or former[slot] for slot in self._slots}
        slowest = min(positions.values(), default=0)
        checkpoints = read_checkpoints(self._store, self._reader) if slowest else {}
        self._seen.resume(
            slowest, ((at, checkpoints.get(slot, NO_CHECKPOINT)) for slot, at in positions.items())
        )
        self._position = slowest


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
            self._polled = batches.table_versions(self._store, self._tables)
        return self._polled != self._committed

    def commit(self) -> None:
        self._committed = self._polled
