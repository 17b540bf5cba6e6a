"""Reports the health of Fleetlens's own pipeline. It comes from the tables, so any process can do this."""

from contextlib import suppress
from dataclasses import dataclass

from fleetlens_analytics.alerts.notifier import silenced_notifications
from fleetlens_analytics.health import stalls
from fleetlens_analytics.health.repair import describe_damage
from fleetlens_analytics.tracker.revision_queue import LONGEST_WAIT
from fleetlens_core.clock import DAY, MINUTE, SECOND, nanoseconds
from fleetlens_core.model.health import Stall
from fleetlens_core.model.lease import Lease
from fleetlens_core.model.notification import DeliveryState
from fleetlens_core.queries import batches, damage, notifications
from fleetlens_core.queries.leases import leases_renewed_after
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import TRACKER, Stream, progress

_RECENT = 15 * MINUTE
# A feed reader saves its position only after it has done work, and at most every 30 seconds. So it may have
# handled the batches just after its saved position. Only the tracker also saves while it is idle.
_UNSAVED_PROGRESS = 45 * SECOND
_ALLOWED_DELAY = 2 * MINUTE  # several times the interval of the slowest job
_MAX_DELIVERIES = 100
_SHOW_DAMAGE_FOR = 7 * DAY

# Each stage's name on the page, the name of its feed reader, and the stream that it reads.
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
    """When the oldest batch that the stage has not handled was published. None unless the stage is behind."""


@dataclass(frozen=True)
class PipelineHealth:
    last_stored: int | None
    recent_rows: int | None
    """The number of spans, scores and notes stored in the last 15 minutes. None for a limited caller."""
    stages: list[Stage]
    overdue_alerts: int
    failed_alerts: int
    """The number that failed in the last day. Both counts of alerts stop at 100."""
    has_destinations: bool
    replicas: list[Lease] | None
    """The live analytics processes. None with the embedded store, and for a limited caller."""

    @property
    def behind(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.waiting_since]


@dataclass(frozen=True)
class Faults:
    stalls: list[str]
    """A sentence about each stalled job. Stalls that stop alerts come first."""
    stalled_jobs: set[str]
    taken_over: list[str]
    """A sentence about each missing replica whose work the others do."""
    damage: list[tuple[int, str]]
    """For each damaged table or spool: when damage was last found, and a description."""


def current_faults(store: Store, settings: Settings, own_stalls: list[Stall]) -> Faults:
    """Return stalled jobs and recent data damage. `own_stalls` are included even if ClickHouse is down."""
    stalled, damaged, limits = list(own_stalls), [], settings.queries.limits()
    with suppress(StoreError):  # the caller's other queries will report the error
        stalled += stalls.of_other_processes(store.unlimited, settings, limits=limits)
        damaged = damage.by_place(store.unlimited, store.now() - _SHOW_DAMAGE_FOR, limits)
    taken_over = [stall for stall in stalled if not (stall.job or stall.stops_alerts)]
    stalled = sorted(
        (each for each in stalled if each not in taken_over), key=lambda each: not each.stops_alerts
    )
    if store.within:  # the details may name other teams' destinations, and count their traces
        return Faults(
            stalls=["Someone with unlimited access can see which part."] if stalled else [],
            stalled_jobs={stall.job for stall in stalled},
            taken_over=[],
            damage=[(place.last_found, "Some of your runs may be missing.") for place in damaged[:1]],
        )
    return Faults(
        stalls=[stalls.describe(stall) for stall in stalled],
        stalled_jobs={stall.job for stall in stalled},
        taken_over=[stalls.describe(stall) for stall in taken_over],
        damage=[(place.last_found, describe_damage(place)) for place in damaged],
    )


def pipeline_health(store: Store, settings: Settings) -> PipelineHealth:
    """A limited caller is told whether the stages keep up, and only about their own alerts."""
    now, limits, whole = store.now(), settings.queries.limits(), store.unlimited
    forwarders = [
        (f"Forwarding to {each.name}", f"forwarder:{each.name}", Stream.VERDICTS)
        for each in settings.forwarding.destinations
        if not store.within
    ]
    stages = []
    for name, reader, stream in (*_STAGES, *forwarders):
        handled_until = progress(whole, reader) + (0 if reader == TRACKER else _UNSAVED_PROGRESS)
        oldest = batches.first_publication_after(whole, stream, handled_until, limits)
        # The tracker's position does not pass a batch until the runs that the batch changed are revised.
        allowed = _ALLOWED_DELAY + (LONGEST_WAIT if reader == TRACKER else 0)
        waiting_since = oldest if oldest and now - oldest > allowed else None
        stages.append(Stage(name, job=reader.partition(":")[0], waiting_since=waiting_since))
    activity = batches.stream_activity(whole, Stream.SPANS, now - _RECENT, limits)
    pending, failed = (
        notifications.newest(store, state=state, limit=_MAX_DELIVERIES, limits=limits)
        for state in (DeliveryState.PENDING, DeliveryState.FAILED)
    )
    silenced = silenced_notifications(store, pending, limits)
    return PipelineHealth(
        last_stored=activity.last_published_at or None,
        recent_rows=None if store.within else activity.recent_rows,
        stages=stages,
        overdue_alerts=sum(
            now - each.created_at > _ALLOWED_DELAY for each in pending if each.id not in silenced
        ),
        failed_alerts=sum(now - each.created_at < DAY for each in failed),
        has_destinations=bool(settings.alerts.destinations),
        replicas=None if store.embedded or store.within else _live_replicas(store, settings, now),
    )


def _live_replicas(store: Store, settings: Settings, now: int) -> list[Lease]:
    after = now - nanoseconds(settings.analytics.takeover_after)
    leases = leases_renewed_after(store, after, settings.queries.limits())
    return [each for each in sorted(leases, key=lambda each: (each.replica, each.since)) if not each.ended]
