"""What the sampler and the forwarder read from the summaries."""

from collections.abc import Mapping, Sequence

from fleetlens_core.clock import HOUR
from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.common import IN_BATCHES, OF_HOURS_AND_IDS, SLOW_QUERY, hours_and_ids
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.queries.summaries import CLOSED, SINCE_HOUR
from fleetlens_core.store import Store, Values

# These columns are most of a summary's bytes, and no sampling reason or rule uses them.
_EMPTY = {
    "''": ("details", "score_details", "user_id"),
    "map()": ("measures", "labels", "owners", "gap_sources"),
    "[]": ("gaps", "doubts", "tools", "errors", "services", "finding_ids"),
}
_LEFT_EMPTY = ", ".join(f"{empty} AS {column}" for empty, columns in _EMPTY.items() for column in columns)


def closed_traces_in_batches(store: Store, batch_ids: Sequence[str], slots: Slots) -> dict[str, Run]:
    """Return each trace's latest closed summary from these batches, with its largest fields left empty."""
    return _latest(store, f"{IN_BATCHES} AND {CLOSED} AND {owned_by(slots)}", {"ids": list(batch_ids)})


def read_slim_summaries(store: Store, first_seen: Mapping[str, int]) -> dict[str, Run]:
    """Like `read_summaries`, with the largest fields left empty."""
    found: dict[str, Run] = {}
    for values in hours_and_ids(first_seen):
        found |= _latest(store, OF_HOURS_AND_IDS, values)
    return found


def _latest(store: Store, condition: str, values: Values) -> dict[str, Run]:
    # FINAL would read every column of each granule that may hold a trace, and not only of those that do.
    rows = f"SELECT * REPLACE ({_LEFT_EMPTY}) FROM summaries WHERE {condition}"
    revisions = store.select(Run, f"FROM ({rows})", values)
    return {run.trace_id: run for run in sorted(revisions, key=lambda run: run.version)}


def count_decided_runs_by_value(
    store: Store, *, since: int, decided_until: int, max_values: int
) -> list[tuple[str, str, int]]:
    """Return (dimension, value, runs) for each dimension's commonest values, among runs that have a verdict.

    Every run that closed before `decided_until` is assumed to have a verdict. Only later runs are checked,
    because the ids of all runs might not fit in memory.
    """
    return store.rows(
        "SELECT dimension.1 AS name, dimension.2 AS value, count() AS seen FROM runs"
        " ARRAY JOIN dimensions AS dimension"
        f" WHERE {SINCE_HOUR} AND (first_closed BETWEEN 1 AND {{decided:Int64}} OR trace_id IN"
        " (SELECT trace_id FROM verdicts WHERE inserted_at >= {decided:Int64} AND closed))"
        f" GROUP BY name, value ORDER BY seen DESC LIMIT {max_values:d} BY name",
        {"hour": since // HOUR, "decided": decided_until},
        SLOW_QUERY,
    )
