"""Pieces of SQL that several query modules share. Code outside `queries` never needs them."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from fleetlens_core.clock import HOUR
from fleetlens_core.model.run import Run
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.store import Store, Values, in_chunks

_KeyedByHour = TypeVar("_KeyedByHour", Run, Verdict)

IN_BATCHES = "batch_id IN {ids:Array(String)}"
"""Bind `ids` to a list of batch ids."""
OF_TRACES = "trace_id IN {ids:Array(String)}"
"""Bind `ids` to a list of trace ids."""
# Match (hour, id) pairs. With two separate lists, every id would be searched for in every hour.
OF_HOURS_AND_IDS = (
    "hour IN {hours:Array(UInt32)}"
    " AND (hour, trace_id) IN arrayZip({hours:Array(UInt32)}, {ids:Array(String)})"
)
"""Bind one of the results of `hours_and_ids`."""

SLOW_QUERY = {"max_execution_time": 600}
"""Limits for a statement that reads a long history, such as when a job starts."""


def hours_and_ids(first_seen: Mapping[str, int]) -> Iterator[Values]:
    """Yield the values for as many statements as it takes to look up these traces."""
    for ids in in_chunks(sorted(first_seen, key=first_seen.__getitem__)):
        yield {"hours": [first_seen[trace_id] // HOUR for trace_id in ids], "ids": ids}


def select_by_trace(
    store: Store, row_type: type[_KeyedByHour], table: str, first_seen: Mapping[str, int], limits: Values
) -> dict[str, _KeyedByHour]:
    """Return each trace's current row from a table that is sorted by `(hour, trace_id)`."""
    found: dict[str, _KeyedByHour] = {}
    for values in hours_and_ids(first_seen):
        rows = store.select(row_type, f"FROM {table} FINAL WHERE {OF_HOURS_AND_IDS}", values, limits)
        found.update((row.trace_id, row) for row in rows)
    return found
