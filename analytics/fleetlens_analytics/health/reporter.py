"""Everything that the watchdog needs from the store, read and written on a thread of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
from prometheus_client import Gauge

from fleetlens_analytics.health import damage, stalls
from fleetlens_analytics.health.damage import DamagedPlace
from fleetlens_analytics.incidents.silences import active_silences
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.health import Damage, Stall
from fleetlens_core.model.incident import Silence
from fleetlens_core.model.incident_notification import Notification
from fleetlens_core.queries.learned import learn
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TableFeed

_FILES = Gauge("fleetlens_damaged_files", "Parts and spool files set aside in the last day.", ["place"])
_ROWS = Gauge("fleetlens_damaged_rows", "The rows in those files, where they could be counted.", ["place"])

DAMAGE_ALERT_LASTS = HOUR
"""Damage that is found within this time of other damage belongs to the same alert."""

_TOPIC = "own_alerts"
_LONGEST_INTERVAL = 5.0
_MOST_UNWRITTEN = 1000
_LONGEST_GAP_IN_REPORTS = 3
_NO_ANSWER_AFTER = 30 * SECOND


@dataclass(frozen=True)
class Known:
    """What the store said when it was last read."""

    other_stalls: list[Stall] = field(default_factory=list)
    recent_damage: list[DamagedPlace] = field(default_factory=list)
    silences: list[Silence] = field(default_factory=list)


class Reporter:
    """Writes this process's stalls and spool damage. In analytics it also reads those of the others."""

    name = "reporter"

    def __init__(
        self,
        settings: Settings,
        store: Store,
        own_stalls: Callable[[], list[Stall]],
        take_spool_damage: Callable[[], Sequence[Damage]] = list,
    ) -> None:
        self._report_every = stalls.report_every(settings)
        self.interval = min(_LONGEST_INTERVAL, self._report_every / SECOND)
        self.known = Known()
        self.alerts: list[Notification] | None = None
        """The watchdog's notifications. It sets this, and they are saved. None until they have been read."""
        self._refused = False
        self._waiting_since: int | None = None
        self._settings = settings
        self._store = store
        self._own_stalls = own_stalls
        self._take_spool_damage = take_spool_damage
        self._watches = Role.ANALYTICS in settings.roles
        self._unwritten: list[Damage] = []
        self._reported: tuple[int, bool] = 0, False
        self._listening_since = self._heard_at = 0
        self._changes = TableFeed(store, "damage", "silences")
        self._read_at = 0
        self._saved_alerts: list[Notification] = []
        self._damaged_places: set[str] = set()

    @property
    def has_read(self) -> bool:
        return self._read_at > 0

    @property
    def store_works(self) -> bool:
        since = self._waiting_since
        return not self._refused and (since is None or self._store.clock.now() - since < _NO_ANSWER_AFTER)

    def tick(self) -> bool:
        now = self._waiting_since = self._store.clock.now()
        try:
            self._write(now)
            if self._watches:
                self._keep_alerts()
                self._read(now)
        except StoreError:
            self._refused = True
            raise
        finally:
            self._waiting_since = None
        self._refused = False
        return False

    def _write(self, now: int) -> None:
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += self._take_spool_damage()
        for each in self._unwritten:  # after a long outage, it would be too old for an alert
            each.found_at = now
        damage.record(self._store, self._unwritten)
        self._unwritten = []
        own = self._own_stalls()
        reported_at, had_stalls = self._reported
        # An analytics replica reports even when it is well, because its silence is a fault.
        wanted = own or (self._watches and not self._store.embedded)
        if bool(own) != had_stalls or (wanted and now - reported_at >= self._report_every):
            stalls.write(self._store, stalls.process_name(self._settings), own)
            self._reported = now, bool(own)

    def _keep_alerts(self) -> None:
        """So that a restart neither repeats an alert nor leaves it unresolved."""
        key = str(self._settings.analytics.replica)
        if (alerts := self.alerts) is None:
            saved = self._store.scalar(
                "SELECT value FROM learned FINAL WHERE topic = {topic:String} AND key = {key:String}",
                {"topic": _TOPIC, "key": key},
            )
            self.alerts = self._saved_alerts = msgspec.json.decode(saved or "[]", type=list[Notification])
        elif alerts != self._saved_alerts:
            learn(self._store, _TOPIC, {key: alerts})
            self._saved_alerts = alerts

    def _read(self, now: int) -> None:
        store, known = self._store, self.known
        # After a gap in our own reading, as in an outage, the others need time to report again.
        heard_at = store.now()
        if heard_at - self._heard_at > _LONGEST_GAP_IN_REPORTS * self._report_every:
            self._listening_since = heard_at
        self._heard_at = heard_at
        others = stalls.of_other_processes(store, self._settings, listening_since=self._listening_since)
        self.known = Known(others, known.recent_damage, known.silences)
        if self._changes.poll() or now - self._read_at >= MINUTE:
            today = damage.damaged_places(store, now - DAY)
            self._export(today)
            recent = damage.damaged_places(store, now - DAMAGE_ALERT_LASTS) if today else []
            self.known = Known(others, recent, active_silences(store))
            self._changes.commit()
            self._read_at = now

    def _export(self, places: list[DamagedPlace]) -> None:
        current = {each.place: each for each in places}
        self._damaged_places |= current.keys()
        for name in self._damaged_places:
            _FILES.labels(name).set(current[name].files if name in current else 0)
            _ROWS.labels(name).set(current[name].rows if name in current else 0)
