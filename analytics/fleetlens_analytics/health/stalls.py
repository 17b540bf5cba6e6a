"""The table `process_health`, through which processes learn of each other's stalled jobs."""

import socket

from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.model.health import ProcessHealth, Stall
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

_REPORTS_PER_LIMIT = 6
_MOST_PROCESSES = 1000


class _Report(ProcessHealth, kw_only=True):
    inserted_at: int


def replica_name(replica: int) -> str:
    return f"analytics replica {replica}"


def process_name(settings: Settings) -> str:
    if set(settings.roles) == set(Role) and settings.clickhouse.url is None:
        return "Fleetlens"
    if Role.ANALYTICS in settings.roles:
        return replica_name(settings.analytics.replica)
    return f"{settings.roles[0]} {socket.gethostname()}:{settings.port}"


def report_every(settings: Settings) -> int:
    """Several reports fit into `health.stalled_after`, so one that is late raises no alarm."""
    return nanoseconds(settings.health.stalled_after) // _REPORTS_PER_LIMIT


def write(store: Store, process: str, stalls: list[Stall]) -> None:
    store.insert("process_health", [ProcessHealth(process=process, stalls=stalls)])


def of_other_processes(
    store: Store, settings: Settings, *, listening_since: int | None = None, limits: Values = None
) -> list[Stall]:
    """Their stalled jobs, and the analytics replicas that have stopped reporting.

    Given `listening_since`, no replica counts as silent for the time before it: nobody can report while
    ClickHouse is down. Without it, a replica that has never reported is left out.
    """
    if store.embedded:
        return []
    now, limit = store.now(), nanoseconds(settings.health.stalled_after)
    reports = store.select(
        _Report, f"FROM process_health FINAL ORDER BY inserted_at DESC LIMIT {_MOST_PROCESSES}", None, limits
    )
    stalls = [stall for each in reports if now - each.inserted_at <= limit for stall in each.stalls]
    heard_at = {each.process: each.inserted_at for each in reports}
    for name in map(replica_name, range(settings.analytics.replicas)):
        last = max(heard_at.get(name, 0), listening_since or 0)
        if last and now - last > limit:
            seconds = (now - last) / SECOND
            stalls.append(
                Stall(process=name, job="", problem="has not reported", seconds=seconds, stops_alerts=True)
            )
    return [stall for stall in stalls if stall.process != process_name(settings)]


def describe(stall: Stall) -> str:
    length = f"{stall.seconds:.0f} s" if stall.seconds < 120 else f"{stall.seconds / 60:,.0f} minutes"
    if not stall.job:
        return f"{stall.process.capitalize()} {stall.problem} for {length}."
    where = "" if stall.process == "Fleetlens" else f" in {stall.process}"
    return f"The {stall.job} job{where} {stall.problem} for {length}."
