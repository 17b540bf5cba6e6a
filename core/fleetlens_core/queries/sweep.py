"""The sweep's statements, which examine one partition of `hot_spans` and move its spans.

`sampling/sweep.py` in the analytics package explains the steps and their order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.model.note import ERASED
from fleetlens_core.queries.common import IN_BATCHES, OF_TRACES
from fleetlens_core.queries.spans import IS_CONTENT_SPAN
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, batch_floor

PARTITION_LENGTH = 10 * MINUTE
"""`hot_spans` is partitioned by insert time, in periods of this length."""

_AFTER_ALL_IDS = "g"  # trace ids and batch ids are hexadecimal
_SLOW = {"max_execution_time": 1800}
_COPY = {**_SLOW, "min_insert_block_size_bytes": 32 * 2**20}  # the default takes 1 GB more memory

_IN_ID_RANGE = "trace_id > {after:String} AND trace_id <= {last:String}"
_FROM_PAGE = (
    f"FROM hot_spans WHERE inserted_at >= {{start:Int64}} AND inserted_at < {{end:Int64}} AND {_IN_ID_RANGE}"
)
_IN_PAGE = f"{_IN_ID_RANGE} AND trace_id IN (SELECT trace_id {_FROM_PAGE})"
_IN_HOURS = "hour IN {hours:Array(UInt32)}"
_WITH_FINAL_VERDICT = f"SELECT trace_id FROM verdicts FINAL WHERE {_IN_HOURS} AND {_IN_ID_RANGE} AND final"
_AND_WITHOUT_STEPS = "UNION ALL SELECT arrayJoin({without_steps:Array(String)})"


@dataclass(frozen=True)
class Page:
    """The traces in one partition whose ids are in a range. The default range is the whole partition."""

    start: int
    """The partition's earliest insert time."""
    after: str = ""
    last: str = _AFTER_ALL_IDS
    hours: Sequence[int] = ()
    """The hours in which these traces were first seen, which locate their summaries and verdicts."""

    def values(self, **more: object) -> dict[str, Any]:
        times = {"start": self.start, "end": self.start + PARTITION_LENGTH, "hours": list(self.hours)}
        return {**times, "after": self.after, "last": self.last, **more}


def hot_partitions(store: Store) -> list[int]:
    """Return the start of each partition, oldest first."""
    # Grouping by the partition key lets ClickHouse answer from each part's header.
    sql = f"SELECT min(inserted_at) FROM hot_spans GROUP BY intDiv(inserted_at, {PARTITION_LENGTH})"
    return sorted(first // PARTITION_LENGTH * PARTITION_LENGTH for (first,) in store.rows(sql))


def hot_traces(store: Store, page: Page, limit: int) -> pl.DataFrame:
    """Return the page's first traces by id, with each trace's number of hot spans and earliest batch."""
    store.await_replicas("hot_spans", "verdicts")
    return store.frame(
        f"SELECT trace_id, count() AS hot_spans, min(toString(batch_id)) AS hot_batch {_FROM_PAGE}"
        f" GROUP BY trace_id ORDER BY trace_id LIMIT {limit:d}",
        page.values(),
        _SLOW,
    )


def count_hot_spans(store: Store, page: Page) -> int:
    return int(store.scalar(f"SELECT count() {_FROM_PAGE}", page.values(), _SLOW))


def first_seen_hours(store: Store, page: Page) -> list[int]:
    sql = f"SELECT DISTINCT intDiv(first_seen, {HOUR}) FROM trace_index WHERE {_IN_PAGE}"
    return [hour for (hour,) in store.rows(sql, page.values(), _SLOW)]


def page_verdicts(store: Store, page: Page) -> pl.DataFrame:
    sql = f"SELECT * EXCEPT inserted_at FROM verdicts FINAL WHERE {_IN_HOURS} AND {_IN_PAGE}"
    return store.frame(sql, page.values())


def page_summaries(store: Store, page: Page) -> pl.DataFrame:
    return store.frame(
        "SELECT trace_id, state, version AS summary_version, spans AS summarised_spans, first_batch"
        f" FROM summaries FINAL WHERE {_IN_HOURS} AND {_IN_PAGE}",
        page.values(),
        _SLOW,
    )


def page_steps(store: Store, page: Page, first_batch: str | None) -> pl.DataFrame:
    """Return each trace's number of spans in `steps`, and their batches. With no `first_batch`, read none."""
    return store.frame(
        "SELECT trace_id, uniqExactIf(span_id, kind != 'log') AS stored_spans,"
        " groupUniqArray(toString(batch_id)) AS batches"
        f" FROM steps WHERE batch_id >= {{floor:String}} AND {_IN_PAGE} GROUP BY trace_id",
        page.values(floor=first_batch or _AFTER_ALL_IDS),
        _SLOW,
    )


def count_steps_by_batch(store: Store, batch_ids: Iterable[str]) -> dict[str, int]:
    sql = f"SELECT batch_id, count() FROM steps WHERE {IN_BATCHES} GROUP BY batch_id"
    return dict(row for ids in in_chunks(batch_ids) for row in store.rows(sql, {"ids": ids}))


def insert_final_verdicts(store: Store, verdicts: pl.DataFrame) -> None:
    """Insert changed rows of `page_verdicts`."""
    store.insert_arrow("verdicts", verdicts.to_arrow(compat_level=pl.CompatLevel.oldest()))


def carry_undecided_spans(store: Store, page: Page, without_steps: Sequence[str]) -> None:
    """Copy the spans of traces with no final verdict into the current partition, except `without_steps`.

    Content from log events is left behind if its trace sent no span, because that trace gets no verdict.
    """
    # On several shards, ClickHouse 25.8 refuses these two subqueries if they are joined with UNION.
    has_spans = (
        f"trace_id IN (SELECT trace_id FROM summaries WHERE {_IN_HOURS} AND {_IN_ID_RANGE})"
        f" OR trace_id IN (SELECT trace_id {_FROM_PAGE} AND NOT {IS_CONTENT_SPAN})"
    )
    undecided = f"trace_id NOT IN ({_WITH_FINAL_VERDICT} {_AND_WITHOUT_STEPS}) AND ({has_spans})"
    _copy_spans(store, "hot_spans", undecided, page.values(without_steps=list(without_steps)))


def copy_kept_spans(store: Store, page: Page, without_steps: Sequence[str]) -> None:
    """Copy the spans of traces with a final verdict to keep them, and of `without_steps`, to `spans`."""
    store.await_replicas("verdicts")
    kept = f"trace_id IN ({_WITH_FINAL_VERDICT} AND kept {_AND_WITHOUT_STEPS})"
    _copy_spans(store, "spans", kept, page.values(without_steps=list(without_steps)))


def copy_late_kept_spans(store: Store, page: Page, sweep_began: int) -> None:
    """Copy to `spans` the spans that the sweep left behind, although their trace is now kept."""
    # Another partition's sweep may have made a late verdict final. It still has the sampler's batch id.
    late = store.rows(
        f"SELECT trace_id FROM verdicts FINAL WHERE {_IN_HOURS} AND {_IN_PAGE} AND kept"
        " AND (NOT final OR batch_id >= {floor:String})",
        page.values(floor=batch_floor(sweep_began - LOOKBACK)),
        _SLOW,
    )
    elsewhere = f"WHERE inserted_at >= {{end:Int64}} AND {OF_TRACES}"
    left_behind = (
        f"{OF_TRACES} AND (trace_id, span_id) NOT IN (SELECT trace_id, span_id FROM hot_spans {elsewhere})"
        f" AND (trace_id, span_id) NOT IN (SELECT trace_id, span_id FROM spans {elsewhere})"
    )
    for ids in in_chunks(sorted(trace_id for (trace_id,) in late)):
        _copy_spans(store, "spans", left_behind, page.values(ids=ids))


def drop_hot_partition(store: Store, start: int) -> None:
    store.drop_partition("hot_spans", start // PARTITION_LENGTH)


def _copy_spans(store: Store, table: str, condition: str, values: dict[str, Any]) -> None:
    """Copy the page's spans that meet the condition, with a new insert time. Erased traces are skipped."""
    erased = f"SELECT trace_id FROM notes WHERE {_IN_ID_RANGE} AND kind = '{ERASED}'"
    store.command(
        f"INSERT INTO {table} SELECT * REPLACE ({store.insert_time()} AS inserted_at)"
        f" FROM (SELECT * {_FROM_PAGE} AND trace_id NOT IN ({erased}) AND {condition})",
        values,
        _COPY,
    )
