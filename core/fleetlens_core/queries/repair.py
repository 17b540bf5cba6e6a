"""The statements that work out what a damaged data part held, by comparing the tables that survived."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import polars as pl

from fleetlens_core.clock import HOUR
from fleetlens_core.model.note import REBUILD
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK

_LONG_TIMEOUT = {"max_execution_time": 1800}
_TRACES_PER_PAGE = 100_000
_AFTER_EVERY_TRACE_ID = "g"  # trace ids are hexadecimal


class Remedy(Enum):
    """What can be done about rows that a table has lost."""

    REBUILD_INDEX = auto()
    REPUBLISH_BATCHES = auto()
    REBUILD_SUMMARIES = auto()
    REBUILD_FINDINGS = auto()
    READ_AGAIN = auto()
    """Jobs lost their places in their feeds, and go back to an earlier place by themselves."""
    NOT_NEEDED = auto()
    IMPOSSIBLE = auto()


_REMEDIES = {
    "trace_index": Remedy.REBUILD_INDEX,
    "batches": Remedy.REPUBLISH_BATCHES,
    "summaries": Remedy.REBUILD_SUMMARIES,
    "findings": Remedy.REBUILD_FINDINGS,
    "cursors": Remedy.READ_AGAIN,
    "leases": Remedy.NOT_NEEDED,
    "process_health": Remedy.NOT_NEEDED,
    "schema_migrations": Remedy.NOT_NEEDED,
}


def remedy_for(table: str) -> Remedy:
    return _REMEDIES.get(table, Remedy.IMPOSSIBLE)


def rebuild_trace_index(store: Store) -> None:
    """Add an index row for each summary that has none."""
    store.command(
        "INSERT INTO trace_index (trace_id, first_seen, inserted_at)"
        f" SELECT trace_id, min(first_seen), {store.insert_time()} FROM summaries"
        " WHERE trace_id NOT IN (SELECT trace_id FROM trace_index) GROUP BY trace_id",
        limits=_LONG_TIMEOUT,
    )


_INDEX_PAGE = (
    "FROM trace_index WHERE first_seen >= {start:Int64} AND first_seen < {end:Int64}"
    " AND inserted_at <= {indexed_by:Int64} AND trace_id > {after:String} AND trace_id <= {last:String}"
)
_IN_PAGE = f"trace_id IN (SELECT trace_id {_INDEX_PAGE})"
_STORED_FOR_PAGE = (
    "SELECT trace_id, inserted_at AS summarised_at, spans, state = 'open' AS is_open"
    f" FROM summaries FINAL WHERE hour = intDiv({{start:Int64}}, {HOUR}) AND {_IN_PAGE}",
    "SELECT trace_id, uniqExactIf(span_id, kind != 'log') AS stored_spans,"
    " min(toString(batch_id)) AS first_batch, max(toString(batch_id)) AS last_batch,"
    " max(inserted_at) AS last_seen,"
    " max(kind != 'log' AND (parent_span_id = '' OR parent_remote)) AS has_root"
    f" FROM steps WHERE inserted_at >= {{start:Int64}} - {LOOKBACK} AND {_IN_PAGE} GROUP BY trace_id",
    "SELECT trace_id, max(inserted_at) AS last_score_or_note FROM ("
    f"SELECT trace_id, inserted_at FROM scores WHERE {_IN_PAGE} UNION ALL"
    f" SELECT trace_id, inserted_at FROM notes WHERE {_IN_PAGE} AND kind != '{REBUILD}'"
    ") GROUP BY trace_id",
)


def traces_of_hour(store: Store, start: int, indexed_by: int) -> Iterator[pl.DataFrame]:
    """Yield pages of the traces that first arrived in the hour from `start`, with what is stored of each.

    Besides `trace_id`, a page has these columns, which are null if the table has nothing for the trace:

    - from the summary: `summarised_at`, `spans`, `is_open`
    - from the steps: `stored_spans`, `first_batch`, `last_batch`, `last_seen`, `has_root`
    - from the scores and notes: `last_score_or_note`
    """
    values: dict[str, Any] = {"start": start, "end": start + HOUR, "indexed_by": indexed_by, "after": ""}
    next_ids = f"SELECT DISTINCT trace_id {_INDEX_PAGE} ORDER BY trace_id LIMIT {_TRACES_PER_PAGE}"
    while len(page := store.frame(next_ids, {**values, "last": _AFTER_EVERY_TRACE_ID}, _LONG_TIMEOUT)):
        last = page["trace_id"][-1]
        for sql in _STORED_FOR_PAGE:
            stored = store.frame(sql, {**values, "last": last}, _LONG_TIMEOUT)
            page = page.join(stored, on="trace_id", how="left")
        yield page
        values["after"] = last


def missing_findings(store: Store, since: int) -> Iterator[list[tuple[str, list[str], int]]]:
    """Yield pages of (trace id, finding ids, first seen) for findings that only a summary still lists."""
    after = ""
    while rows := store.rows(
        "SELECT trace_id, groupArray(finding_id), any(first_seen) FROM ("
        "SELECT trace_id, first_seen, arrayJoin(finding_ids) AS finding_id FROM summaries FINAL"
        " WHERE trace_id > {after:String} AND inserted_at > {since:Int64}"
        ") WHERE finding_id NOT IN (SELECT id FROM findings)"
        f" GROUP BY trace_id ORDER BY trace_id LIMIT {_TRACES_PER_PAGE}",
        {"after": after, "since": since},
        _LONG_TIMEOUT,
    ):
        yield rows
        after = rows[-1][0]
