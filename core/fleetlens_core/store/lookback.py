"""The part of a feed that finds the manifests which its reader has not seen. See `feeds.py`."""

from bisect import bisect_right, insort
from collections.abc import Iterable
from operator import attrgetter

from fleetlens_core.clock import SECOND
from fleetlens_core.queries import batches
from fleetlens_core.queries.batches import Manifest, Stream
from fleetlens_core.queries.cursors import Checkpoint
from fleetlens_core.store import Store
from fleetlens_core.store.connection import STATEMENT_SECONDS

LOOKBACK = 2 * STATEMENT_SECONDS * SECOND
"""Longer than any insert can take."""
USUAL_DELAY = 3 * SECOND
"""Nearly every manifest is visible this long after its timestamp."""

_CHEAPER_TO_COUNT = 500  # reading this many manifests costs about as much as a second statement
_MAX_RESUMED = 100_000
_TIME = attrgetter("published_at")


class Lookback:
    """Holds the manifests that a reader has seen in the `LOOKBACK` before its position."""

    def __init__(self, store: Store, stream: Stream) -> None:
        self._store = store
        self._stream = stream
        self._seen: list[Manifest] = []
        """Oldest first."""

    def __bool__(self) -> bool:
        return bool(self._seen)

    def unseen(self, position: int, limit: int) -> list[Manifest]:
        """Return the oldest manifests that are not seen. There are at least `limit`, or else all of them."""
        after, recent = position - LOOKBACK, position - USUAL_DELAY
        # Manifests are only added. So if a period has as many as were seen in it, it has none that is new.
        older = self.checkpoint(after, recent)
        if older.manifests > _CHEAPER_TO_COUNT and self.is_complete(older):
            after = recent
        seen = set(self._seen[self._count_until(after) :])
        manifests = batches.manifests_after(self._store, self._stream, after, len(seen) + limit)
        return [manifest for manifest in manifests if manifest not in seen]

    def add(self, manifests: Iterable[Manifest], position: int) -> None:
        """Mark manifests as seen, and forget those that are too far before the reader's position."""
        for manifest in manifests:
            insort(self._seen, manifest, key=_TIME)
        del self._seen[: self._count_until(position - LOOKBACK)]

    def resume(self, position: int, slots: Iterable[tuple[int, Checkpoint]]) -> None:
        """Mark as seen what was handled in every slot, given each slot's saved position and checkpoint."""
        slots = set(slots)
        if not any(checkpoint.until for _, checkpoint in slots):
            return
        # Read before counting, so that a manifest which appears in between is not taken for a handled one.
        manifests = batches.manifests_after(self._store, self._stream, position - LOOKBACK, _MAX_RESUMED)
        handled_until = position
        for saved, checkpoint in slots:
            if saved - LOOKBACK < handled_until:
                checked = checkpoint.until if self.is_complete(checkpoint) else 0
                handled_until = min(handled_until, max(saved - LOOKBACK, checked))
        self._seen = [manifest for manifest in manifests if manifest.published_at <= handled_until]

    def checkpoint(self, after: int, until: int) -> Checkpoint:
        return Checkpoint(after, until, max(0, self._count_until(until) - self._count_until(after)))

    def is_complete(self, checkpoint: Checkpoint) -> bool:
        after, until, manifests = checkpoint
        return batches.count_manifests(self._store, self._stream, after, until) == manifests

    def _count_until(self, instant: int) -> int:
        return bisect_right(self._seen, instant, key=_TIME)
