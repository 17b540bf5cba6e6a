"""Every job of the analytics role, in the order in which data passes through them.

`serve`, `analyze` and the tests all build their jobs here. The only other job that touches the data is the
collector's, which loads the spool into the tables.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_analytics.baselines.job import Baselines
from fleetlens_analytics.cohorts.drift.job import Drift
from fleetlens_analytics.cohorts.scan.job import CohortScan
from fleetlens_analytics.detectors.context.session_linker import SessionLinker
from fleetlens_analytics.detectors.environment.job import EnvironmentFaults
from fleetlens_analytics.detectors.loops.session_job import SessionLoops
from fleetlens_analytics.detectors.repeated.job import RepeatedWork
from fleetlens_analytics.erasure.job import Eraser
from fleetlens_analytics.health.heartbeat import Heartbeat
from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.health.repair import Repair
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.health.watchdog import Watchdog
from fleetlens_analytics.incidents.job import Incidents
from fleetlens_analytics.judges.job import Judges
from fleetlens_analytics.runs.links import Linker
from fleetlens_analytics.sampling.bad_run_keeper import BadRunKeeper
from fleetlens_analytics.sampling.forwarding.job import Forwarder
from fleetlens_analytics.sampling.job import Sampler
from fleetlens_analytics.symptoms.session_job import RepeatedRequests
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_analytics.variants.job import PromptVariants
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Job, JobFactory
from fleetlens_core.model.health import Stall
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)


class RunsOn(Enum):
    EVERY_REPLICA = auto()
    """Each analytics replica runs the job on its own share of the traces."""
    LEADER = auto()
    """The job needs to see every trace, so only replica 0 runs it."""


@dataclass(frozen=True)
class Stage:
    make_job: JobFactory
    runs_on: RunsOn
    sends: bool = False
    """True if the job contacts other services. `analyze` leaves these jobs out."""


STAGES = [
    # Steps in; run summaries and findings out.
    Stage(Tracker, RunsOn.EVERY_REPLICA),
    # Facts that need more than one trace. The tracker reads them back and revises its runs.
    Stage(Linker, RunsOn.LEADER),
    Stage(PromptVariants, RunsOn.LEADER),
    Stage(Baselines, RunsOn.LEADER),
    Stage(SessionLinker, RunsOn.LEADER),
    Stage(SessionLoops, RunsOn.LEADER),
    Stage(RepeatedRequests, RunsOn.LEADER),
    # Scores from the models that the user names. `analyze` and `compare` call them through `judges/files.py`.
    Stage(Judges, RunsOn.LEADER, sends=True),
    # Detectors that compare many runs.
    Stage(EnvironmentFaults, RunsOn.LEADER),
    Stage(RepeatedWork, RunsOn.LEADER),
    Stage(CohortScan, RunsOn.LEADER),
    Stage(Drift, RunsOn.LEADER),
    # Findings in; incidents and alerts out.
    Stage(Incidents, RunsOn.LEADER),
    Stage(Notifier, RunsOn.LEADER, sends=True),
    # Which traces are erased, kept and sent on. The sampler also runs the sweep that expires the rest.
    Stage(Eraser, RunsOn.LEADER),
    Stage(BadRunKeeper, RunsOn.LEADER),
    Stage(Sampler, RunsOn.LEADER),
    Stage(Forwarder, RunsOn.LEADER, sends=True),
]


def data_jobs(settings: Settings, store: Store, *, leader: bool, send: bool) -> list[Job]:
    """Build the jobs in `STAGES` that belong in this process."""
    return [
        stage.make_job(settings, store)
        for stage in STAGES
        if (leader or stage.runs_on is RunsOn.EVERY_REPLICA) and (send or not stage.sends)
    ]


def health_jobs(
    settings: Settings,
    store: Store,
    reporter: Reporter,
    own_stalls: Callable[[], list[Stall]],
    *,
    leader: bool,
) -> Sequence[Job]:
    """Build the jobs that watch Fleetlens itself. Only `serve` runs them.

    `reporter` is the job through which this process shares its faults. Collectors run one too.
    `own_stalls` returns this process's stalled jobs.
    """
    try:
        jobs: list[Job] = [Watchdog(settings, store.clock, reporter, own_stalls)]
    except FleetlensError as error:
        if leader:
            raise
        # Only the leader has to be given the secrets of the alert destinations.
        _LOG.warning("This replica cannot send an alert if replica 0 stops: %s", error)
        return []
    if not leader:
        return jobs
    if settings.health.heartbeat_url:
        jobs.append(
            Heartbeat(settings.health, store.clock, lambda: own_stalls() + reporter.snapshot.other_stalls)
        )
    part_check = PartCheck(settings, store, lambda: bool(own_stalls()))
    with suppress(StoreError):  # the job's first tick meets the same error, and reports it
        part_check.look_for_detached()
    return [*jobs, part_check, Repair(settings, store)]
