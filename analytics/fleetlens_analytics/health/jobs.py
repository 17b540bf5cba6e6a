"""The health jobs that only the leader runs. The `Reporter` and the `Watchdog` run on every replica."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from fleetlens_analytics.health.heartbeat import Heartbeat
from fleetlens_analytics.health.own_alerts import OwnAlerts
from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.health.repair import Repair
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_core.jobs import Job
from fleetlens_core.model.health import Stall
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError


def leader_health_jobs(
    settings: Settings,
    store: Store,
    reporter: Reporter,
    own_stalls: Callable[[], list[Stall]],
    job_stores: Callable[[], Sequence[Store]],
) -> list[Job]:
    """Call this after the other jobs are built, and before they start.

    `own_stalls` returns this process's stalled jobs, and `job_stores` the stores that its jobs were given.
    """
    jobs: list[Job] = [OwnAlerts(store)]
    if settings.health.heartbeat_url:
        jobs.append(
            Heartbeat(settings.health, store.clock, lambda: own_stalls() + reporter.snapshot.other_stalls)
        )
    part_check = PartCheck(settings, store, lambda: bool(own_stalls()), job_stores)
    with suppress(StoreError):  # the job's first tick meets the same error, and reports it
        part_check.look_for_detached()
    return [*jobs, part_check, Repair(settings, store)]
