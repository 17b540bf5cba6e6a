"""How the pipeline is doing, read from its tables so that any process can tell."""

from contextlib import suppress
from dataclasses import dataclass

from fleetlens_analytics.alerts.deliveries import list_deliveries, silenced
from fleetlens_analytics.health import stalls
from fleetlens_analytics.health.damage import DamagedPlace, damaged_places
from fleetlens_analytics.tracker.backlog import LONGEST_WAIT
from fleetlens_core.clock import DAY, MINUTE, SECOND
from fleetlens_core.model.health import Stall
from fleetlens_core.model.incident_notification import DeliveryState
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER, Stream, progress

_RECENT = 15 * MINUTE
# A reader saves its place after work and every 30 seconds at most, so what came just after that place
# may have been handled. Only the tracker also saves while it is idle.
_UNSAVED = 45 * SECOND
_BEHIND = 2 * MINUTE  # several times the slowest job's interval
_MOST_DELIVERIES = 100
_DAMAGE_SHOWN_FOR = 7 * DAY
_STAGES = (
    ("Runs and detectors", TRACKER, Stream.SPANS),
    ("Sampler", "sampler", Stream.RUNS),
    ("Cohort scan", "cohorts", Stream.RUNS),
    ("Incidents", "incidents", Stream.FINDINGS),
)


@dataclass(frozen=True)
class Stage:
    name: str
    job: str
    waiting_since: int | None
    """When the oldest work that it has not done was published. None unless it is behind."""


@dataclass(frozen=True)
class Pipeline:
    last_stored: int | None
    recent_rows: int
    """Spans, scores and notes in the last quarter of an hour."""
    stages: list[Stage]
    overdue_alerts: int
    failed_alerts: int
    """In the last day. Both counts stop at 100."""
    has_destinations: bool

    @property
    def behind(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.waiting_since]


@dataclass(frozen=True)
class Faults:
    stalls: list[str]
    stalled_jobs: set[str]
    damage: list[DamagedPlace]


def faults(store: Store, settings: Settings, own_stalls: list[Stall]) -> Faults:
    """This process's stalled jobs are given even when ClickHouse does not answer."""
    found, damage, limits = list(own_stalls), [], settings.queries.limits()
    with suppress(StoreError):  # the page's other queries report that
        found += stalls.of_other_processes(store, settings, limits=limits)
        damage = damaged_places(store, store.now() - _DAMAGE_SHOWN_FOR, limits)
    found.sort(key=lambda stall: not stall.stops_alerts)
    return Faults([stalls.describe(stall) for stall in found], {stall.job for stall in found}, damage)


def pipeline_health(store: Store, settings: Settings) -> Pipeline:
    now, limits = store.now(), settings.queries.limits()
    forwarders = [
        (f"Forwarding to {each.name}", f"forwarder:{each.name}", Stream.VERDICTS)
        for each in settings.forwarding.destinations
    ]
    stages = []
    for name, reader, stream in (*_STAGES, *forwarders):
        unsaved = 0 if reader == TRACKER else _UNSAVED
        oldest = store.scalar(
            "SELECT inserted_at FROM batches WHERE stream = {stream:String} AND inserted_at > {after:Int64}"
            " ORDER BY inserted_at LIMIT 1",
            {"stream": stream.value, "after": progress(store, reader) + unsaved},
            limits,
        )
        # The tracker's place stays before the changes that are waiting their turn to be written.
        allowed = _BEHIND + (LONGEST_WAIT if reader == TRACKER else 0)
        stages.append(
            Stage(name, reader.partition(":")[0], oldest if oldest and now - oldest > allowed else None)
        )
    [(last_stored, recent_rows)] = store.rows(
        "SELECT max(inserted_at), sumIf(rows, inserted_at > {since:Int64}) FROM batches"
        " WHERE stream = {stream:String}",
        {"stream": Stream.SPANS.value, "since": now - _RECENT},
        limits,
    )
    pending, failed = (
        list_deliveries(store, state=state, limit=_MOST_DELIVERIES, limits=limits)
        for state in (DeliveryState.PENDING, DeliveryState.FAILED)
    )
    held = silenced(store, pending, limits)
    return Pipeline(
        last_stored=last_stored or None,
        recent_rows=recent_rows,
        stages=stages,
        overdue_alerts=sum(now - each.created_at > _BEHIND for each in pending if each.id not in held),
        failed_alerts=sum(now - each.created_at < DAY for each in failed),
        has_destinations=bool(settings.alerts.destinations),
    )
