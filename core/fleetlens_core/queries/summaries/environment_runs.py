"""Closed runs as `EnvironmentRun` rows, for the job that finds faults in the environment."""

from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.blame import DETAILS, EnvironmentRun
from fleetlens_core.queries.summaries import CLOSED_RUN, SINCE_HOUR, newest_hour
from fleetlens_core.store import Store

_MAX_RECENT_PER_AGENT = 2000
_MAX_RECENT = 50_000

# `least` corrects a sender's clock that is ahead: a run cannot end after its last span arrived.
# 'blow' is the stored name of `Blame.blocked_by`.
_COLUMNS = f"""
    trace_id, agent, dimensions['node'] AS node, session_id, owners, least(ended_at, last_seen) AS at,
    JSONExtractRaw(details, '{DETAILS}') AS blame,
    mapFilter((k, v) -> JSONHas(blame, 'blow'), dimensions) AS failure_dimensions
"""


def recent_runs(store: Store, closed_by: int) -> list[EnvironmentRun]:
    """Return each agent's latest runs from the last day that has any data, in order of end time."""
    return store.select(
        EnvironmentRun,
        f"FROM (SELECT {_COLUMNS} FROM runs WHERE {CLOSED_RUN} AND {SINCE_HOUR}"
        " AND first_closed <= {closed_by:Int64}"
        f" ORDER BY at DESC LIMIT {_MAX_RECENT_PER_AGENT} BY agent LIMIT {_MAX_RECENT})"
        " ORDER BY at, trace_id",
        {"hour": max(newest_hour(store) - DAY // HOUR, 0), "closed_by": closed_by},
    )
