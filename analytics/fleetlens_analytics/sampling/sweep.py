"""Nothing expires unexamined.

A partition of `hot_spans` is swept once it is older than the hot window and analytics has caught up
with that moment. A closed trace whose verdict covers every step in the store has that verdict made
final. Then the kept traces' spans are copied to `spans`, and those of traces with no final verdict
are carried into the current partition. Only then is the old one dropped. The evidence is the
tables' contents, so the sweep also mends whatever an earlier stage missed.
"""

from dataclasses import dataclass, field
from typing import Any

import polars as pl
from prometheus_client import Counter

from fleetlens_analytics.sampling.judge import FINAL_RANK
from fleetlens_core.clock import HOUR, MINUTE, SECOND, nanoseconds
from fleetlens_core.metrics import SpanStage, count_spans, report_lag
from fleetlens_core.model.note import ERASED
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, TRACKER, Stream, progress, publish

_PARTITION = 10 * MINUTE
_LOOK_EVERY = 30 * SECOND
_TRACES_PER_PAGE = 100_000
_SLOW = {"max_execution_time": 1800}
_COPY = {**_SLOW, "min_insert_block_size_bytes": 32 * 2**20}  # the default takes 1 GB more memory

_PAGE = "trace_id > {after:String} AND trace_id <= {last:String}"
_HOT = f"FROM hot_spans WHERE inserted_at >= {{start:Int64}} AND inserted_at < {{end:Int64}} AND {_PAGE}"
_EXAMINED = f"{_PAGE} AND trace_id IN (SELECT trace_id {_HOT})"
_IN_HOURS = f"hour IN {{hours:Array(UInt32)}} AND {_EXAMINED}"
_FINAL = f"SELECT trace_id FROM verdicts FINAL WHERE hour IN {{hours:Array(UInt32)}} AND {_PAGE} AND final"
_ERASED = f"SELECT trace_id FROM notes WHERE {_PAGE} AND kind = '{ERASED}'"

_CARRIED = Counter(
    "fleetlens_carried_spans", "Spans that the sweep moved on because their trace was undecided."
)
_REPAIRED = Counter("fleetlens_repaired_traces", "Traces that the sweep found unexamined and sent back.")


@dataclass
class _Place:
    start: int
    after: str = ""
    """The traces up to this id are done."""
    spans: int = 0
    """How many rows those had."""
    carried: tuple[str, int] | None = None
    """The last id and the rows of the page last carried, so that a retry does not carry it again."""
    hours: set[int] = field(default_factory=set)
    """The hours in which its traces were first seen."""


class Sweep:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        # Until LOOKBACK has passed, a slow insert may still land in a partition.
        self._age = max(nanoseconds(settings.sampling.hot_window), LOOKBACK)
        self._place: _Place | None = None
        self._next_look = 0

    def advance(self, judged_until: int) -> bool:
        """Sweep one page of traces. `judged_until` is how far the sampler has read. True: there is more."""
        self._place = self._place or self._ripe(judged_until)
        if self._place is None:
            return False
        start = self._place.start
        page: dict[str, Any] = {"start": start, "end": start + _PARTITION, "after": self._place.after}
        self._store.await_replicas("hot_spans", "verdicts")
        hot = self._store.frame(
            f"SELECT trace_id, count() AS hot_spans, min(toString(batch_id)) AS hot_batch {_HOT}"
            f" GROUP BY trace_id ORDER BY trace_id LIMIT {_TRACES_PER_PAGE}",
            {**page, "last": "g"},
            _SLOW,
        )
        if hot.is_empty():
            # A stalled insert, or a server whose clock is behind, may have added to a page that was done.
            held = self._store.scalar(f"SELECT count() {_HOT}", {**page, "after": "", "last": "g"}, _SLOW)
            if held == self._place.spans:
                self._copy_late_keeps({**page, "after": "", "last": "g", "hours": sorted(self._place.hours)})
                self._store.drop_partition("hot_spans", start // _PARTITION)
            self._place, self._next_look = None, 0
        else:
            page["last"] = hot["trace_id"][-1]
            self._examine(hot, page, self._place)
            self._place.after = page["last"]
            self._place.spans += int(hot["hot_spans"].sum())
        return True

    def _ripe(self, judged_until: int) -> _Place | None:
        if judged_until < self._next_look:
            return None
        self._next_look = judged_until + _LOOK_EVERY
        oldest = self._store.scalar("SELECT min(inserted_at) FROM hot_spans")
        start = oldest // _PARTITION * _PARTITION
        ripe_at = start + _PARTITION + self._age
        report_lag("sweep", self._store.clock, ripe_at if oldest else None)
        if not oldest or judged_until < ripe_at or progress(self._store, TRACKER) < ripe_at:
            return None
        return _Place(start)

    def _examine(self, hot: pl.DataFrame, page: dict[str, Any], place: _Place) -> None:
        hours = self._store.rows(
            f"SELECT DISTINCT intDiv(first_seen, {HOUR}) FROM trace_index WHERE {_EXAMINED}", page, _SLOW
        )
        page["hours"] = [hour for (hour,) in hours]
        place.hours.update(page["hours"])
        verdicts = self._store.frame(
            f"SELECT * EXCEPT inserted_at FROM verdicts FINAL WHERE {_IN_HOURS}", page
        )
        traces = self._evidence(hot, verdicts, page)

        complete = (pl.col("stored_spans").fill_null(0) <= pl.col("summarised_spans")).fill_null(False)
        judged = (pl.col("run_version") == pl.col("summary_version")).fill_null(False)
        is_open = pl.col("state").eq_missing("open")
        undecided = traces.filter(~pl.col("final"))
        decided = undecided.filter(complete & judged & ~is_open).select("trace_id")
        final = verdicts.join(decided, on="trace_id", how="semi")
        final = final.with_columns(final=True, version=pl.col("version") + FINAL_RANK)
        self._store.insert_arrow("verdicts", final.to_arrow(compat_level=pl.CompatLevel.oldest()))
        self._send_back(undecided.filter(~complete | ~(judged | is_open)))

        # A trace that is neither kept nor finally dropped is carried, whatever was read above. Carrying
        # comes first: a verdict that another sweep makes final in between is then caught by one or both.
        copy = f"{self._copy_hot()} AND trace_id"
        # A trace whose steps were lost with a damaged part can never be examined, so it is kept.
        no_steps = ~pl.col("final") & pl.col("stored_spans").is_null() & pl.col("state").is_null()
        page["stepless"] = next(in_chunks(traces.filter(no_steps)["trace_id"]), [])
        stepless = "UNION ALL SELECT arrayJoin({stepless:Array(String)})"
        if place.carried != (this_page := (page["last"], int(hot["hot_spans"].sum()))):
            self._store.command(f"INSERT INTO hot_spans {copy} NOT IN ({_FINAL} {stepless}))", page, _COPY)
            place.carried = this_page
        self._store.await_replicas("verdicts")
        self._store.command(f"INSERT INTO spans {copy} IN ({_FINAL} AND kept {stepless}))", page, _COPY)

        is_stepless = pl.col("trace_id").is_in(pl.Series(page["stepless"], dtype=pl.String).implode())
        settled = pl.col("final") | pl.col("trace_id").is_in(decided["trace_id"].implode()) | is_stepless
        traces = traces.with_columns(kept=pl.col("kept") | is_stepless)
        count_spans(SpanStage.KEPT, int(traces.filter(settled & pl.col("kept"))["hot_spans"].sum()))
        count_spans(SpanStage.EXPIRED, int(traces.filter(settled & ~pl.col("kept"))["hot_spans"].sum()))
        _CARRIED.inc(int(traces.filter(~settled)["hot_spans"].sum()))

    def _copy_late_keeps(self, partition: dict[str, Any]) -> None:
        """An overlapping sampler may have kept a trace after its page was swept with a final drop."""
        kept = f"trace_id IN (SELECT trace_id FROM verdicts FINAL WHERE {_IN_HOURS} AND kept AND NOT final)"
        carried = f"SELECT trace_id, span_id FROM hot_spans WHERE inserted_at >= {{end:Int64}} AND {kept}"
        copy = f"{self._copy_hot()} AND {kept} AND (trace_id, span_id) NOT IN ({carried}))"
        self._store.command(f"INSERT INTO spans {copy}", partition, _COPY)

    def _copy_hot(self) -> str:
        """The start of a query for the page's spans. The caller adds conditions and a closing bracket."""
        stamped = f"SELECT * REPLACE ({self._store.insert_time()} AS inserted_at)"
        return f"{stamped} FROM (SELECT * {_HOT} AND trace_id NOT IN ({_ERASED})"

    def _evidence(self, hot: pl.DataFrame, verdicts: pl.DataFrame, page: dict[str, Any]) -> pl.DataFrame:
        """Each trace with its verdict, its summary, and the steps that the store really holds."""
        summaries = self._store.frame(
            "SELECT trace_id, state, version AS summary_version, spans AS summarised_spans, first_batch"
            f" FROM summaries FINAL WHERE {_IN_HOURS}",
            page,
            _SLOW,
        )
        traces = (
            hot.join(summaries, on="trace_id", how="left")
            .join(verdicts.select("trace_id", "final", "kept", "run_version"), on="trace_id", how="left")
            .with_columns(pl.col("final").fill_null(False))
        )
        floor = traces.filter(~pl.col("final")).select(pl.min_horizontal("hot_batch", "first_batch").min())
        steps = self._store.frame(
            "SELECT trace_id, uniqExactIf(span_id, kind != 'log') AS stored_spans,"
            " groupUniqArray(toString(batch_id)) AS batches"
            f" FROM steps WHERE batch_id >= {{floor:String}} AND {_EXAMINED} GROUP BY trace_id",
            {**page, "floor": floor.item() or "g"},
            _SLOW,
        )
        return traces.join(steps, on="trace_id", how="left")

    def _send_back(self, traces: pl.DataFrame) -> None:
        """Publish these traces' batches again, so that analytics and then the sampler take another look."""
        for ids in in_chunks(traces["batches"].explode().drop_nulls().unique().sort()):
            for batch_id, rows in self._store.rows(
                "SELECT batch_id, count() FROM steps WHERE batch_id IN {ids:Array(String)} GROUP BY batch_id",
                {"ids": ids},
            ):
                publish(self._store, batch_id, {Stream.SPANS: rows})
        _REPAIRED.inc(len(traces))
