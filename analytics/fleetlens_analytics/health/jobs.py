"""The jobs that watch Fleetlens itself. Only `serve` runs them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from fleetlens_analytics.health.heartbeat import Heartbeat
from fleetlens_analytics.health.part_check import PartCheck
from fleetlens_analytics.health.repair import Repair
from fleetlens_analytics.health.reporter import Reporter
from fleetlens_analytics.health.watchdog import Watchdog
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import Job
from fleetlens_core.model.health import Stall
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import StoreError

_LOG = logging.getLogger(__name__)


def health_jobs(
    settings: Settings,
    store: Store,
    reporter: Reporter,
    own_stalls: Callable[[], list[Stall]],
    *,
    leader: bool,
) -> Sequence[Job]:
    """Build the health jobs of an analytics replica.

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
