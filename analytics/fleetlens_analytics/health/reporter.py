"""Shares this process's faults through the store, and reads the faults of the other processes.

The reporter does the watchdog's reading. They are separate jobs on separate threads, so
the watchdog keeps running while a ClickHouse statement hangs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from prometheus_client import Gauge

from fleetlens_analytics.health import stalls
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.health import Damage, DamagedPlace, Stall
from fleetlens_core.model.incident import Silence
from fleetlens_core.queries import damage, process_health, silences
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TableFeed

_FILES = Gauge("fleetlens_damaged_files", "Damaged parts and spool files found in the last day.", ["place"])
_ROWS = Gauge("fleetlens_damaged_rows", "Rows in the damaged files that could be counted.", ["place"])

DAMAGE_ALERT_LASTS = HOUR
"""Damage that is found within this time of other damage belongs to the same alert."""

_MAX_INTERVAL_SECONDS = 5.0
_MAX_UNSAVED_DAMAGE = 1000
_MISSED_REPORTS_IN_OUTAGE = 3  # a longer gap between this job's reads is taken for a ClickHouse outage
_STORE_HANGS_AFTER = 30 * SECOND


@dataclass(frozen=True)
class Snapshot:
    """What the reporter last read from the store. It is replaced as a whole, so any thread can read it."""

    other_stalls: list[Stall] = field(default_factory=list)
    recent_damage: list[DamagedPlace] = field(default_factory=list)
    silences: list[Silence] = field(default_factory=list)


class Reporter:
    """Writes this process's stalled jobs and spool damage. Holds unsaved damage in memory until it can.

    In the analytics role it also reads a `Snapshot`.
    """

    name = "reporter"

    def __init__(
        self,
        settings: Settings,
        store: Store,
        own_stalls: Callable[[], list[Stall]],
        take_spool_damage: Callable[[], Sequence[Damage]] = list,
    ) -> None:
        self._report_every = stalls.report_every(settings)
        self.interval = min(_MAX_INTERVAL_SECONDS, self._report_every / SECOND)
        self.snapshot = Snapshot()
        self._settings = settings
        self._store = store
        self._own_stalls = own_stalls
        self._take_spool_damage = take_spool_damage
        self._is_analytics = Role.ANALYTICS in settings.roles
        self._feed = TableFeed(store, damage.TABLE, silences.TABLE)
        self._tick_started_at: int | None = None
        self._last_tick_failed = False
        self._unsaved_damage: list[Damage] = []
        self._reported_at = 0
        self._reported_stalls: set[tuple[str, bool]] = set()
        self._listening_since = self._stalls_read_at = self._damage_read_at = 0
        self._gauge_labels: set[str] = set()

    @property
    def has_snapshot(self) -> bool:
        return self._damage_read_at > 0

    @property
    def store_works(self) -> bool:
        """False if the last tick failed, or if the current tick has waited too long for ClickHouse."""
        started_at = self._tick_started_at
        hangs = started_at is not None and self._store.clock.now() - started_at >= _STORE_HANGS_AFTER
        return not (self._last_tick_failed or hangs)

    def tick(self) -> bool:
        now = self._tick_started_at = self._store.clock.now()
        try:
            self._write_spool_damage(now)
            self._write_own_stalls(now)
            if self._is_analytics:
                self._read_other_stalls()
                self._read_damage_and_silences(now)
        except StoreError:
            self._last_tick_failed = True
            raise
        finally:
            self._tick_started_at = None
        self._last_tick_failed = False
        return False

    def _write_spool_damage(self, now: int) -> None:
        if len(self._unsaved_damage) < _MAX_UNSAVED_DAMAGE:
            self._unsaved_damage += self._take_spool_damage()
        for each in self._unsaved_damage:
            each.found_at = now  # after a long outage, the real time would be too old to raise an alert
        damage.insert(self._store, self._unsaved_damage)
        self._unsaved_damage = []

    def _write_own_stalls(self, now: int) -> None:
        own = self._own_stalls()
        # An analytics replica reports even when it is healthy, so that the others notice if it disappears.
        reports_regularly = own or (self._is_analytics and not self._store.embedded)
        is_due = reports_regularly and now - self._reported_at >= self._report_every
        current = {(each.job, each.stops_alerts) for each in own}
        if is_due or current != self._reported_stalls:
            process_health.insert(self._store, stalls.process_name(self._settings), own)
            self._reported_at, self._reported_stalls = now, current

    def _read_other_stalls(self) -> None:
        now = self._store.now()
        if now - self._stalls_read_at > _MISSED_REPORTS_IN_OUTAGE * self._report_every:
            self._listening_since = now  # give the other processes time to report again
        self._stalls_read_at = now
        others = stalls.of_other_processes(self._store, self._settings, listening_since=self._listening_since)
        self.snapshot = replace(self.snapshot, other_stalls=others)

    def _read_damage_and_silences(self, now: int) -> None:
        if self._feed.poll() or now - self._damage_read_at >= MINUTE:
            last_day = damage.by_place(self._store, now - DAY)
            self._update_gauges(last_day)
            recent = damage.by_place(self._store, now - DAMAGE_ALERT_LASTS) if last_day else []
            self.snapshot = replace(
                self.snapshot, recent_damage=recent, silences=silences.active(self._store)
            )
            self._feed.commit()
            self._damage_read_at = now

    def _update_gauges(self, places: list[DamagedPlace]) -> None:
        current = {each.place: each for each in places}
        self._gauge_labels |= current.keys()
        for name in self._gauge_labels:
            _FILES.labels(name).set(current[name].files if name in current else 0)
            _ROWS.labels(name).set(current[name].rows if name in current else 0)
