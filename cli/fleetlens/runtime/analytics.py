"""The analytics role of one process: builds the jobs for whatever work the process holds."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakSet

from fleetlens.runtime.handover import Handover
from fleetlens.runtime.reloader import Reloader
from fleetlens.runtime.runner import Runner, Supervisor
from fleetlens_analytics import pipeline
from fleetlens_analytics.health.jobs import leader_health_jobs
from fleetlens_analytics.health.own_alerts import OwnAlerts
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.health.watchdog import Watchdog
from fleetlens_analytics.judges.job import Judges
from fleetlens_analytics.leases.keeper import HANDOVER_LIMIT, Claim, Holding, LeaseKeeper, Part
from fleetlens_analytics.sampling.job import Sampler
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_collector.redaction import Redactor
from fleetlens_core.clock import SECOND, SteadyClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.job_gauges import GaugeValues
from fleetlens_core.jobs import Job
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.settings import Settings
from fleetlens_core.settings.sampling import SamplingSettings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.fence import ALWAYS_OPEN, Fence, FencedStore

_LOG = logging.getLogger(__name__)
_WAIT_FOR_RENEWAL_SECONDS = 2.0


class Analytics:
    """With the embedded store, the process holds all the work for ever. Otherwise its lease decides."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        supervisor: Supervisor,
        reporter: Reporter,
        config: Path | None,
        spool_age: Callable[[], int] = lambda: 0,
    ) -> None:
        self._settings, self._store = settings, store
        self._supervisor, self._reporter, self._spool_age = supervisor, reporter, spool_age
        self._own_slots = Slots.share(settings.analytics.replica, settings.analytics.replicas)
        self._job_stores: dict[Part, Store] = {}
        self._samplers: WeakSet[Sampler] = WeakSet()
        self._sampling, self._sampling_lock = settings.sampling, threading.Lock()
        self._keeper: LeaseKeeper | None = None
        self._handover = Handover(self._holdings, self._build, supervisor)
        self._everything = [
            Holding(Claim(Part.OWN, ALL_SLOTS), ALWAYS_OPEN),
            Holding(Claim(Part.LEAD), ALWAYS_OPEN),
        ]

        jobs: list[Job] = [Reloader(config, self._reconfigure)] if config else []
        can_lead = store.embedded or self._can_do(Claim(Part.LEAD), "lead")
        if can_lead:
            jobs.append(
                Watchdog(
                    settings, store.clock, reporter, supervisor.stalls, self._own_alerts, self._should_lead
                )
            )
        if not store.embedded:
            # The lease has its own connections, so that it never waits behind the jobs' statements.
            patience = max(1, int(settings.analytics.takeover_after.total_seconds() / 2))
            self._lease_store = Store(settings, store.clock, reply_seconds=patience)
            self._keeper = LeaseKeeper(
                settings,
                self._lease_store,
                SteadyClock(),
                lambda: supervisor.needs_takeover() or self._handover.cannot_build,
                can_lead=can_lead,
                can_hold_slots=self._can_do(Claim(Part.OWN, self._own_slots), "hold slots"),
            )
            jobs.append(self._handover)
        self._runners = [Runner(job) for job in jobs]
        self._lease_runner = Runner(self._keeper) if self._keeper else None
        self._stopping: list[Runner] = []

    def start(self) -> None:
        if self._lease_runner:
            self._supervisor.start([self._lease_runner])
        else:
            self._handover.tick()
        self._supervisor.start(self._runners)

    def stop(self) -> None:
        """Ask the jobs to stop. The lease is still renewed, until `end_lease`."""
        for runner in self._runners:
            runner.stop()
        self._stopping = self._handover.stop()

    def end_lease(self, deadline: float) -> None:
        """Wait for the jobs' last ticks, and let the other replicas take over without waiting."""
        if not (self._keeper and self._lease_runner):
            return
        jobs_deadline = min(deadline, time.monotonic() + HANDOVER_LIMIT / SECOND)
        for runner in self._stopping:
            runner.join(jobs_deadline)
        self._lease_runner.stop()
        # A renewal that hangs means that ClickHouse would not take the last write either.
        if self._lease_runner.join(time.monotonic() + _WAIT_FOR_RENEWAL_SECONDS):
            try:
                self._keeper.end()
            except StoreError as error:
                _LOG.warning("The other replicas will take over when the lease runs out: %s", error)
            self._lease_store.close()

    def _holdings(self) -> Sequence[Holding]:
        return self._keeper.holdings if self._keeper else self._everything

    def _own_alerts(self) -> OwnAlerts | None:
        return next(iter(self._handover.running(OwnAlerts)), None)

    def _should_lead(self) -> bool:
        return self._keeper is None or self._keeper.should_lead

    def _can_do(self, claim: Claim, action: str) -> bool:
        """Build the jobs once, which reads their secrets. Only replica 0 must have them all."""
        closed = Fence(self._store.clock, 0)
        closed.close()
        try:
            with GaugeValues().in_use():
                self._build(Holding(claim, closed))
        except FleetlensError as error:
            if self._settings.analytics.replica == 0:
                raise
            _LOG.warning("This replica cannot %s, even if another replica stops. %s", action, error)
            return False
        return True

    def _build(self, holding: Holding) -> Sequence[Job]:
        settings, claim = self._settings, holding.claim
        store = self._store if self._store.embedded else FencedStore(self._store, holding.fence)
        self._job_stores[claim.part] = store
        if claim.part is Part.LEAD:
            jobs = pipeline.leader_jobs(settings, store, send=True)
            jobs += leader_health_jobs(
                settings,
                store,
                self._reporter,
                self._supervisor.stalls,
                lambda: list(self._job_stores.values()),
            )
        else:
            jobs = pipeline.slot_jobs(self._settings_for(claim.slots), store, claim.slots, send=True)
        for job in jobs:
            if isinstance(job, Tracker):
                job.spool_age = self._spool_age
            if isinstance(job, Judges):
                job.redact = Redactor(settings).scores
            if isinstance(job, Sampler):
                with self._sampling_lock:
                    self._samplers.add(job)
                    job.reconfigure(self._sampling)
        return jobs

    def _settings_for(self, slots: Slots) -> Settings:
        """Give a few slots that were taken over a smaller cache than the replica's own."""
        analytics = self._settings.analytics
        cache_bytes = int(analytics.cache_bytes * min(1, len(slots) / len(self._own_slots)))
        return self._settings.model_copy(
            update={"analytics": analytics.model_copy(update={"cache_bytes": cache_bytes})}
        )

    def _reconfigure(self, sampling: SamplingSettings) -> None:
        with self._sampling_lock:
            self._sampling = sampling
            for sampler in self._samplers:
                sampler.reconfigure(sampling)
