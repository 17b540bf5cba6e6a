"""The table `process_health`, through which processes learn of each other's stalled jobs."""

from fleetlens_core.model.health import ProcessHealth, Stall
from fleetlens_core.store import Store, Values

_MAX_PROCESSES = 1000


class StoredReport(ProcessHealth, kw_only=True):
    inserted_at: int


def insert(store: Store, process: str, stalls: list[Stall]) -> None:
    store.insert("process_health", [ProcessHealth(process=process, stalls=stalls)])


def latest(store: Store, limits: Values = None) -> list[StoredReport]:
    """Return each process's latest report."""
    clauses = f"FROM process_health FINAL ORDER BY inserted_at DESC LIMIT {_MAX_PROCESSES}"
    return store.select(StoredReport, clauses, None, limits)
