"""The job that delivers the outbox, at least once."""

from functools import partial

import msgspec

from fleetlens_analytics.alerts import deliveries
from fleetlens_analytics.alerts.destinations import open_destination
from fleetlens_analytics.alerts.excerpt import excerpt
from fleetlens_analytics.alerts.lane import Lane
from fleetlens_analytics.alerts.links import base_url
from fleetlens_analytics.alerts.wording import Wording, word
from fleetlens_core.clock import MINUTE
from fleetlens_core.jobs import JobFactory
from fleetlens_core.metrics import report_lag
from fleetlens_core.model.incident_notification import Attempt, DeliveryState, Notification
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TableFeed

# A backlog may be longer than the lanes hold.
_REREAD_EVERY = MINUTE


class Notifier:
    """Its constructor reads the destinations' secrets, so that a missing one stops the start."""

    name = "notifier"
    interval = 0.5

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._base_url = base_url(settings)
        self._outbox = TableFeed(store, "notifications", "silences")
        self._lanes = {
            name: Lane(name, open_destination(name, each), store.clock)
            for name, each in settings.alerts.named_destinations().items()
        }
        self._unrecorded: dict[str, tuple[Notification, Attempt]] = {}
        self._read_at: int | None = None
        self._reread_at: int | None = None

    @property
    def busy(self) -> bool:
        """Whether a request is under way."""
        return any(lane.busy for lane in self._lanes.values())

    def tick(self) -> bool:
        if not self._lanes:
            return False
        now = self._store.clock.now()
        try:
            self._record()
            self._read(now)
        finally:  # what is already in hand goes out while the store is down
            for lane in self._lanes.values():
                lane.start(now, partial(self._word, lane.destination.settings.include_content))
            oldest = min(filter(None, (lane.oldest for lane in self._lanes.values())), default=None)
            report_lag(self.name, self._store.clock, oldest)
        return False

    def _record(self) -> None:
        for lane in self._lanes.values():
            self._unrecorded.update((each.id, (each, attempt)) for each, attempt in lane.collect())
        results = self._unrecorded.values()
        deliveries.record(self._store, [each for each, _ in results], [attempt for _, attempt in results])
        self._unrecorded = {}

    def _read(self, now: int) -> None:
        if self._read_at is None:
            self._resume_repeats(now)
        if self._outbox.poll() or (self._reread_at is not None and now >= self._reread_at):
            pending = deliveries.pending(self._store)
            silenced = deliveries.silenced(self._store, pending)
            for name, lane in self._lanes.items():
                lane.hold((each for each in pending if each.destination == name), silenced)
            self._cancel([each for each in pending if each.id in silenced and silenced[each.id].obsolete])
            self._abandon([each for each in pending if each.destination not in self._lanes], now)
            rereads = [now + _REREAD_EVERY, *(each.until for each in silenced.values())]
            self._read_at, self._reread_at = now, min(rereads) if pending else None
            self._outbox.commit()

    def _cancel(self, obsolete: list[Notification]) -> None:
        """The resolution is still sent, because an attempt that timed out may have opened an alert."""
        cancelled = [msgspec.structs.replace(each, state=DeliveryState.CANCELLED) for each in obsolete]
        deliveries.record(self._store, cancelled, [])

    def _resume_repeats(self, now: int) -> None:
        if names := [name for name, lane in self._lanes.items() if lane.destination.repeats]:
            for each in deliveries.still_firing(self._store, names):
                self._lanes[each.destination].keep_telling(each, now)

    def _abandon(self, strays: list[Notification], now: int) -> None:
        """Not at once: in a rollout, the other copy's settings may name the destination."""
        old = [each for each in strays if now - each.created_at >= deliveries.GIVE_UP_AFTER]
        error = "the destination is no longer in the settings"
        deliveries.record(
            self._store,
            [msgspec.structs.replace(each, state=DeliveryState.FAILED) for each in old],
            [Attempt(notification_id=each.id, attempted_at=now, error=error) for each in old],
        )

    def _word(self, include_content: bool, notification: Notification) -> Wording:
        try:
            content = excerpt(self._store, notification.message.incident) if include_content else ""
        except StoreError:  # the alert matters more than its excerpt
            content = ""
        return word(notification, self._base_url, content)


JOBS: list[JobFactory] = [Notifier]
