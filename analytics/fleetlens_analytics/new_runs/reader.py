"""One reader of new summaries for all the leader's jobs.

Every statement has a fixed cost, and a batch costs more to read once its part has been merged with older
ones. So the job that first wants a batch reads it for all, and leaves each other job the rows and columns
that it has asked for.

The reader is only a cache. Each job has its own feed and position, and reads for itself whatever was not
kept for it. No lock is held during a statement, so a slow or failing job delays no other.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from fleetlens_core.clock import SECOND
from fleetlens_core.queries.batches import manifests_after
from fleetlens_core.queries.summaries import new_runs
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, Batches, Feed, Manifest, Stream
from fleetlens_core.store.lookback import Lookback

Selection = Callable[[pl.DataFrame], pl.DataFrame]
"""Takes rows of `new_runs.in_batches`, and returns the rows and columns that a job needs, with `batch_id`.
It must judge each row by itself, because the batches that it is given together vary."""

MAX_KEPT_ROWS = 400_000
"""For each job. It is enough for a job that ticks every 15 seconds, at 10,000 closed runs a second."""

_FEW_ROWS = 1000  # so few are kept whole, because each selection has a fixed cost too
_SHARE_LISTING_FOR = 2 * SECOND  # the interval of the most frequent jobs
_MAX_LISTED = 20_000
_LISTING_MARGIN = 30 * SECOND  # so that a listing also serves the jobs that tick less often


@dataclass(frozen=True, eq=False)
class _Listing:
    """The manifests that were published after `after` and could be seen at the time `at`."""

    after: int
    at: int
    manifests: list[Manifest]
    made_at: int
    """By this process's clock."""
    writes: int
    """The embedded store's count of published batches, just before the listing was made."""


class _Kept(NamedTuple):
    manifests: Sequence[Manifest]
    rows: pl.DataFrame
    is_selected: bool

    @property
    def size(self) -> int:
        """A whole row is about four times the size of a selected one."""
        return len(self.manifests) + len(self.rows) * (1 if self.is_selected else 4)


class RunReader:
    """Holds the latest list of manifests, and knows the feeds of one set of jobs. Threads may share it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._feeds: dict[str, RunFeed] = {}
        self._listing: _Listing | None = None

    def feed(self, name: str, selection: Selection | None = None, *, renamed_from: str = "") -> "RunFeed":
        """Return a new feed, which replaces any of the same name. With no selection, it gives no rows."""
        feed = RunFeed(self, name, selection, renamed_from)
        self._feeds = {**self._feeds, name: feed}  # another thread may be iterating over the old one
        return feed

    def listing(self, after: int, writes: int, used: _Listing | None) -> _Listing | None:
        """Return a recent listing other than `used`, or None if there are too many manifests for one."""
        latest, clock = self._listing, self.store.clock
        if latest and latest.after <= after:
            is_recent = 0 <= clock.now() - latest.made_at < _SHARE_LISTING_FOR
            if (is_recent and latest is not used) or (self.store.embedded and latest.writes == writes):
                return latest
        after, now = after - _LISTING_MARGIN, self.store.now()
        manifests = manifests_after(self.store, Stream.RUNS, after, _MAX_LISTED)
        if len(manifests) == _MAX_LISTED:
            return None
        listing = self._listing = _Listing(after, now, manifests, clock.now(), writes)
        return listing

    def read(self, manifests: Sequence[Manifest], reader: "RunFeed") -> pl.DataFrame:
        """Read these batches for one feed, and offer them to the others."""
        rows = new_runs.in_batches(self.store, [each.batch_id for each in manifests])
        for feed in self._feeds.values():
            if feed is not reader:
                feed.offer(manifests, rows)
        return rows


class _SharedLookback(Lookback):
    """Finds a feed's unseen manifests in the reader's listing."""

    def __init__(self, reader: RunReader, writes: Callable[[], int]) -> None:
        super().__init__(reader.store, Stream.RUNS)
        self.used: _Listing | None = None
        self._reader = reader
        self._writes = writes
        self._handled: set[Manifest] = set()
        self._handled_until = -LOOKBACK

    def wants(self, manifest: Manifest) -> bool:
        """Other jobs' threads call this too."""
        return manifest.published_at > self._handled_until and manifest not in self._handled

    def unseen(self, position: int, limit: int) -> list[Manifest]:
        after = position - LOOKBACK
        self.used = self._reader.listing(after, self._writes(), self.used)
        if self.used is None:
            return super().unseen(position, limit)
        first = bisect_right(self.used.manifests, after, key=lambda each: each.published_at)
        return [each for each in self.used.manifests[first:] if each not in self._handled]

    def add(self, manifests: Iterable[Manifest], position: int) -> None:
        super().add(manifests := list(manifests), position)
        self._handled_until = position - LOOKBACK
        self._handled.update(manifests)
        if len(self._handled) > 2 * len(self._seen):
            self._handled = set(self._seen)


class RunFeed(Feed):
    """A feed of summaries whose statements are shared. Call `poll`, then `rows`, and then `commit`."""

    def __init__(self, reader: RunReader, name: str, selection: Selection | None, renamed_from: str) -> None:
        super().__init__(reader.store, Stream.RUNS, name, renamed_from=renamed_from)
        self._shared = reader
        self._selection = selection
        self._seen = self._lookback = _SharedLookback(reader, lambda: self._writes_polled)
        self._kept: list[_Kept] = []
        self._lock = threading.Lock()

    def poll(self, max_rows: int = 50_000) -> Batches:
        batches = super().poll(max_rows)
        listing = self._lookback.used
        if listing and not (self._store.embedded and listing.writes >= self._writes_polled):
            # The poll has seen only what had been published when the listing was made.
            self.reached, self._writes_polled = min(self.reached, listing.at), listing.writes
        return batches

    def rows(self, batches: Batches) -> pl.DataFrame:
        """Return the job's selection from these batches, in no particular order and without `batch_id`."""
        assert self._selection
        missing = set(batches)
        selected: list[pl.DataFrame] = []
        whole: list[pl.DataFrame] = []
        for kept in self._kept:
            if found := missing.intersection(kept.manifests):
                missing -= found
                rows = kept.rows if len(found) == len(kept.manifests) else _within(kept.rows, found)
                (selected if kept.is_selected else whole).append(rows)
        if missing:
            whole.append(self._shared.read([each for each in batches if each in missing], self))
        if whole or not selected:
            selected.append(self._selection(pl.concat(whole) if whole else new_runs.no_runs()))
        return pl.concat(selected).drop("batch_id")

    def commit(self, *, durable_until: int | None = None) -> None:
        super().commit(durable_until=durable_until)
        with self._lock:
            self._kept = [kept for kept in self._kept if any(map(self._lookback.wants, kept.manifests))]

    def offer(self, manifests: Sequence[Manifest], rows: pl.DataFrame) -> None:
        """Keep the job's selection from rows that another job has read. This runs in that job's thread."""
        if not self._selection or not any(map(self._lookback.wants, manifests)):
            return
        with suppress(Exception):  # the job will read these batches itself, and the error is then its own
            is_large = len(rows) > _FEW_ROWS
            new = _Kept(manifests, self._selection(rows) if is_large else rows, is_selected=is_large)
            with self._lock:
                if sum(kept.size for kept in self._kept) + new.size < MAX_KEPT_ROWS:
                    self._kept = [*self._kept, new]


def latest_revisions(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep each trace's row with the highest `version`, and drop that column."""
    order = rows.select("trace_id", "version").with_row_index().sort("version", maintain_order=True)
    return rows.drop("version")[order.unique("trace_id", keep="last")["index"]]


def _within(rows: pl.DataFrame, manifests: Collection[Manifest]) -> pl.DataFrame:
    return rows.filter(pl.col("batch_id").is_in([each.batch_id for each in manifests]))
