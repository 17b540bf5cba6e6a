"""Names the processes, finds the stalled jobs of other processes, and describes stalls for people."""

import socket

from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.model.health import Stall
from fleetlens_core.queries import process_health
from fleetlens_core.queries.leases import leases_renewed_after
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

_REPORTS_PER_STALL_LIMIT = 6
_SINGLE_PROCESS = "Fleetlens"


def replica_name(replica: int) -> str:
    return f"analytics replica {replica}"


def process_name(settings: Settings) -> str:
    if set(settings.roles) == set(Role) and settings.clickhouse.url is None:
        return _SINGLE_PROCESS
    if Role.ANALYTICS in settings.roles:
        return replica_name(settings.analytics.replica)
    return f"{settings.roles[0]} {socket.gethostname()}:{settings.port}"


def report_every(settings: Settings) -> int:
    """Return the time between reports. It is short enough that one late report raises no alarm."""
    return nanoseconds(settings.health.stalled_after) // _REPORTS_PER_STALL_LIMIT


def of_other_processes(
    store: Store, settings: Settings, *, listening_since: int | None = None, limits: Values = None
) -> list[Stall]:
    """Return the other processes' stalled jobs, plus a stall for each analytics replica that has gone quiet.

    Such a stall stops alerts only if the other replicas cannot do all the work.

    `listening_since` is when the caller last regained access to ClickHouse. Missing reports before that time
    are ignored, because no replica can report during an outage. If it is None, a replica that has never
    reported is left out.
    """
    if store.embedded:
        return []
    now, limit = store.now(), nanoseconds(settings.health.stalled_after)
    reports = process_health.latest(store, limits)
    stalls = [stall for each in reports if now - each.inserted_at <= limit for stall in each.stalls]
    reported_at = {each.process: each.inserted_at for each in reports}
    # These are all the recent leases, and not only the live ones, so that a handover raises no alarm.
    leases = [each for each in leases_renewed_after(store, now - limit, limits) if not each.ended]
    replicas = min((each.replicas for each in leases), default=settings.analytics.replicas)
    for name in map(replica_name, range(replicas)):
        last = max(reported_at.get(name, 0), listening_since or 0)
        if last and now - last > limit:
            seconds = (now - last) / SECOND
            others = [each for each in leases if replica_name(each.replica) != name]
            covered = any(each.can_lead for each in others) and any(each.can_hold_slots for each in others)
            stalls.append(
                Stall(
                    process=name,
                    job="",
                    problem="has not reported",
                    seconds=seconds,
                    stops_alerts=not covered,
                )
            )
    return [stall for stall in stalls if stall.process != process_name(settings)]


def describe(stall: Stall) -> str:
    length = f"{stall.seconds:.0f} s" if stall.seconds < 120 else f"{stall.seconds / 60:,.0f} minutes"
    if not stall.job:
        covered = "" if stall.stops_alerts else " The other replicas have taken over its work."
        return f"{stall.process.capitalize()} {stall.problem} for {length}.{covered}"
    where = "" if stall.process == _SINGLE_PROCESS else f" in {stall.process}"
    return f"The {stall.job} job{where} {stall.problem} for {length}."
