"""The summaries from which each tool's usual repeats are learned."""

from fleetlens_core.model.loop import HEALTHY_REPEATS
from fleetlens_core.queries.summaries.baselines import RecentRuns
from fleetlens_core.store import Store

_MAX_TOOLS = 10_000


def healthy_repeats(store: Store, recent: RecentRuns, min_runs: int) -> list[tuple[str, str, int]]:
    """Return (service, tool, rounds): the 90th percentile of the runs that repeated the tool harmlessly."""
    return recent.rows(
        store,
        f"SELECT service, entry.1 AS tool, quantileExactHigh(0.9)(entry.2) FROM {recent.table}"
        f" ARRAY JOIN JSONExtractKeysAndValues(details, '{HEALTHY_REPEATS}', 'UInt32') AS entry"
        f" WHERE details LIKE '%{HEALTHY_REPEATS}%' GROUP BY service, tool HAVING count() >= {min_runs:d}"
        f" ORDER BY count() DESC LIMIT {_MAX_TOOLS}",
    )
