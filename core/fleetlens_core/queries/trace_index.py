"""The `trace_index` table, which maps a trace id to the time when the trace was first seen.

Summaries and verdicts are sorted by the hour of that time, so a look-up by trace id starts here.
"""

from collections.abc import Iterable, Iterator, Mapping

import polars as pl

from fleetlens_core.model import Row
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.slots import owned_by
from fleetlens_core.store import Store, Values, in_chunks

TABLE = "trace_index"

_IDS_PER_PAGE = 1_000_000


class _Entry(Row, kw_only=True):
    trace_id: str
    first_seen: int


def index_traces(store: Store, first_seen: Mapping[str, int]) -> None:
    store.insert(TABLE, [_Entry(trace_id=trace_id, first_seen=at) for trace_id, at in first_seen.items()])


def first_seen_times(store: Store, trace_ids: Iterable[str], limits: Values = None) -> dict[str, int]:
    """Return when each trace was first seen. Unknown traces are left out."""
    found: dict[str, int] = {}
    for ids in in_chunks(trace_ids):
        found.update(
            store.rows(
                "SELECT trace_id, min(first_seen) FROM trace_index"
                " WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id",
                {"ids": ids},
                limits,
            )
        )
    return found


def count_indexed_traces(store: Store, slots: Slots) -> int:
    return int(store.scalar(f"SELECT count() FROM trace_index WHERE {owned_by(slots)}"))


def stored_trace_ids(store: Store, slots: Slots) -> Iterator[pl.Series]:
    """Yield pages of the ids of the slots' traces that are indexed or have a score or a note.

    An id may appear more than once.
    """
    tables = [TABLE, "scores", "notes"]
    # While a damaged index is being rebuilt, only the summaries have all the ids.
    if store.scalar("SELECT count() FROM damage FINAL WHERE place = 'trace_index' AND NOT repaired"):
        tables.append("summaries")
    for table in tables:
        after = ""
        while True:
            page = store.frame(
                f"SELECT trace_id FROM {table} WHERE trace_id > {{after:String}} AND {owned_by(slots)}"
                f" ORDER BY trace_id LIMIT {_IDS_PER_PAGE}",
                {"after": after},
            )["trace_id"]
            yield page
            if len(page) < _IDS_PER_PAGE:
                break
            after = page[-1]
