"""The `summaries` table, which has one row for each revision of a trace's summary.

The row with the highest `version` is current. `summaries FINAL` reads only current rows, and the view `runs`
is `summaries FINAL WHERE is_run`. The table is sorted by `(hour, trace_id)`, where `hour` is the hour in
which the trace was first seen, so a query should limit `hour` or `batch_id`.

This module has the statements that several jobs share. Each other module in the package serves one purpose.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fleetlens_core.model.loop import LOOPED
from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.common import IN_BATCHES, SLOW_QUERY, select_by_trace
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.store import Store, Values, feeds

TABLE = "summaries"

DIMENSIONS_WITH_A_COLUMN = ("agent", "service", "model")
"""These are much cheaper to read from their own columns than from the `dimensions` map."""
CLOSED = "state != 'open'"
CLOSED_RUN = f"is_run AND {CLOSED}"
LOOPED_RUN = f"if(mapContains(measures, '{LOOPED}'), measures['{LOOPED}'] > 0, has(finding_kinds, 'loop'))"
"""The run really looped. A summary from an earlier release has no such measure, so its finding decides."""
KNOWN_LLM_CALLS = "if(bounds['llm_calls'] = 'unknown', NULL, llm_calls)"
"""As `Run.known_llm_calls`."""
SINCE_HOUR = "hour >= {hour:UInt32}"
"""Bind `hour` to a time in nanoseconds divided by `HOUR`."""
LATEST_REVISION = "ORDER BY version DESC LIMIT 1 BY trace_id"


class OpenTrace(NamedTuple):
    trace_id: str
    last_seen: int
    whole: bool
    """True if the trace has its root span and no orphans."""


def may_be_low(*figures: str) -> str:
    """Return SQL that is true if the run's value for one of these fields may be under the true one."""
    return " OR ".join(f"bounds['{figure}'] IN ('at_least', 'estimate')" for figure in figures) or "false"


def may_be_high(*figures: str) -> str:
    return " OR ".join(f"bounds['{figure}'] IN ('at_most', 'estimate')" for figure in figures) or "false"


def latest_in_batches(columns: str, condition: str) -> str:
    """Return a subquery for each trace's latest revision that is in some batches and meets the condition.

    Bind `ids` to the batch ids. This is for the other modules of this package.
    """
    return f"(SELECT {columns} FROM summaries WHERE {IN_BATCHES} AND {condition} {LATEST_REVISION})"


def insert_summaries(store: Store, runs: Sequence[Run]) -> None:
    """Insert summaries that already have their batch id. The caller then publishes the batch."""
    store.insert(TABLE, runs)


def publish_summaries_after_crash(store: Store, since: int) -> None:
    feeds.publish_after_crash(store, feeds.Stream.RUNS, TABLE, since)


def read_summaries(store: Store, first_seen: Mapping[str, int], limits: Values = None) -> dict[str, Run]:
    """Return the current summaries by trace id. `first_seen` maps each trace id to its `first_seen` time."""
    return select_by_trace(store, Run, TABLE, first_seen, limits)


def find_summaries(store: Store, trace_ids: Iterable[str], limits: Values = None) -> dict[str, Run]:
    """Like `read_summaries`, for a caller that has only the trace ids. It costs one more query."""
    return read_summaries(store, first_seen_times(store, trace_ids, limits), limits)


def newest_hour(store: Store) -> int:
    """Return the latest `hour` in the table, or 0 if the table is empty."""
    return int(store.scalar("SELECT max(hour) FROM summaries"))


def open_traces(store: Store, slots: Slots) -> list[OpenTrace]:
    rows = store.rows(
        "SELECT trace_id, last_seen, has_root AND orphans = 0 FROM summaries FINAL"
        f" WHERE state = 'open' AND {owned_by(slots)}",
        limits=SLOW_QUERY,
    )
    return [OpenTrace(trace_id, last_seen, bool(whole)) for trace_id, last_seen, whole in rows]
