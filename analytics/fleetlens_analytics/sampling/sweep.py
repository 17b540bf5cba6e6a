"""The sweep: removes old spans from `hot_spans`, but never before their trace has a verdict.

A partition of `hot_spans` is swept once it is older than the hot window, and the tracker and the sampler have
both read up to that moment in every slot. The sweep takes the partition's traces in pages. For each page:

1. If a trace is closed, and its verdict covers all its stored steps, the verdict is made final.
2. If the tracker or the sampler missed part of a trace, the trace's batches are published again.
3. The spans of traces with no final verdict are *carried*: copied into the current partition.
4. The spans of kept traces are copied to `spans`.

After the last page the partition is dropped. The sweep goes by what the tables contain, not by what other
jobs report, so it also corrects anything that those jobs missed.

Replicas take turns to sweep a whole partition. A slot's spans are scattered over it, so if each replica swept
its own slots, each would read most of the partition.
"""

from dataclasses import dataclass, field, replace

import polars as pl
from prometheus_client import Counter

from fleetlens_analytics.sampling.decision import FINAL_RANK
from fleetlens_core.clock import SECOND, nanoseconds
from fleetlens_core.metrics import SpanStage, count_spans, report_lag
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.queries import sweep as queries
from fleetlens_core.queries.sweep import PARTITION_LENGTH, Page
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, TRACKER, Stream, progress, publish

SAMPLER, SAMPLER_FINDINGS = "sampler", "sampler_findings"
"""The names of the sampler's two readers."""
MAX_CLOCK_SKEW = 30 * SECOND
"""Between the servers of a ClickHouse cluster."""

_CHECK_EVERY = 30 * SECOND
_HAS_ONLY_LOG_EVENTS = pl.col("stored_spans").eq_missing(0) & pl.col("state").is_null()

_CARRIED = Counter(
    "fleetlens_carried_spans", "Spans that stayed in the hot window because their trace had no final verdict."
)
_REPAIRED = Counter(
    "fleetlens_repaired_traces", "Traces that analytics had missed, and that the sweep published again."
)


@dataclass
class _Partition:
    """The partition that is being swept, and how far the sweep has got."""

    start: int
    began_at: int
    swept_until: str = ""
    """The traces up to this id are done."""
    swept_spans: int = 0
    """How many rows those traces had."""
    last_carried: tuple[str, int] | None = None
    """The last id and row count of the page that was carried last, so that a retry does not repeat it."""
    hours: set[int] = field(default_factory=set)
    """The hours in which the swept traces were first seen."""
    finished_at: int | None = None
    """When the last page was done."""


class Sweep:
    def __init__(
        self, settings: Settings, store: Store, slots: Slots = ALL_SLOTS, *, traces_per_page: int = 100_000
    ) -> None:
        self._store = store
        self._slots = slots
        self._traces_per_page = traces_per_page
        # A slow insert may still land in a partition until LOOKBACK has passed.
        self._min_age = max(nanoseconds(settings.sampling.hot_window), LOOKBACK)
        self._partition: _Partition | None = None
        self._next_check = 0

    def advance(self, decided_until: int) -> bool:
        """Sweep one page. Return True if there may be more. The sampler has read up to `decided_until`."""
        if decided_until < self._next_check:
            return False
        partition = self._partition = self._partition or self._due_partition(decided_until)
        if partition is not None and partition.finished_at is None:
            if self._sweep_next_page(partition):
                return True
            partition.finished_at = self._store.now()
        # Another replica's sampler may be about to keep a trace whose drop this sweep made final. Once it
        # has read past the end of the sweep, that verdict is stored, and `_drop` saves the trace's spans.
        if partition is None or not self._others_have_decided((partition.finished_at or 0) + MAX_CLOCK_SKEW):
            self._next_check = decided_until + _CHECK_EVERY
            return False
        self._drop(partition)
        self._partition = None
        return True

    def _due_partition(self, decided_until: int) -> _Partition | None:
        """Return the oldest partition that it is this replica's turn to sweep, if it is ready."""
        start = next(filter(self._slots.has_turn, queries.hot_partitions(self._store)), None)
        due_at = (start or 0) + PARTITION_LENGTH + self._min_age
        report_lag("sweep", self._store.clock, None if start is None else due_at)
        if start is None or decided_until < due_at or progress(self._store, TRACKER) < due_at:
            return None
        return _Partition(start, self._store.now()) if self._others_have_decided(due_at) else None

    def _others_have_decided(self, instant: int) -> bool:
        others = ALL_SLOTS - self._slots
        readers = (SAMPLER, SAMPLER_FINDINGS) if others else ()
        return all(progress(self._store, reader, others) >= instant for reader in readers)

    def _sweep_next_page(self, partition: _Partition) -> bool:
        """Return False if there is none."""
        rest = Page(partition.start, after=partition.swept_until)
        hot = queries.hot_traces(self._store, rest, self._traces_per_page)
        if hot.is_empty():
            return False
        page = replace(rest, last=hot["trace_id"][-1])
        page = replace(page, hours=queries.first_seen_hours(self._store, page))
        partition.hours.update(page.hours)
        self._sweep_page(hot, page, partition)
        partition.swept_until = page.last
        partition.swept_spans += int(hot["hot_spans"].sum())
        return True

    def _drop(self, partition: _Partition) -> None:
        whole = Page(partition.start, hours=sorted(partition.hours))
        # A stalled insert, or a server whose clock is behind, may have added rows to a finished page.
        # In that case the partition stays, and is swept again.
        if queries.count_hot_spans(self._store, whole) == partition.swept_spans:
            # Another sampler may have kept a trace after this sweep made its drop final.
            queries.copy_late_kept_spans(self._store, whole, partition.began_at)
            queries.drop_hot_partition(self._store, partition.start)

    def _sweep_page(self, hot: pl.DataFrame, page: Page, partition: _Partition) -> None:
        verdicts = queries.page_verdicts(self._store, page)
        traces = self._describe_traces(hot, verdicts, page)

        stored_spans = pl.col("stored_spans").fill_null(0)
        summary_is_current = (stored_spans <= pl.col("summarised_spans")).fill_null(False)
        verdict_is_current = (pl.col("run_version") == pl.col("summary_version")).fill_null(False)
        is_open = pl.col("state").eq_missing("open")
        not_final = traces.filter(~pl.col("final") & ~_HAS_ONLY_LOG_EVENTS)
        now_final = not_final.filter(summary_is_current & verdict_is_current & ~is_open).select("trace_id")
        final_verdicts = verdicts.join(now_final, on="trace_id", how="semi")
        final_verdicts = final_verdicts.with_columns(final=True, version=pl.col("version") + FINAL_RANK)
        queries.insert_final_verdicts(self._store, final_verdicts)
        self._publish_again(not_final.filter(~summary_is_current | ~(verdict_is_current | is_open)))

        # A trace whose steps were lost to disk damage can never get a verdict, so it is kept. One statement
        # takes only one chunk of ids. Any further such traces are carried, and kept by a later sweep.
        lost_steps = not_final.filter(pl.col("stored_spans").is_null() & pl.col("state").is_null())
        without_steps: list[str] = next(in_chunks(lost_steps["trace_id"]), [])

        # Both copies read the verdicts again, rather than rely on the frames above. Carrying must come first.
        # Then, if another sweep makes a verdict final in between, at least one copy includes the trace.
        this_page = page.last, int(hot["hot_spans"].sum())
        if partition.last_carried != this_page:
            queries.carry_undecided_spans(self._store, page, without_steps)
            partition.last_carried = this_page
        queries.copy_kept_spans(self._store, page, without_steps)
        _count_swept_spans(traces, now_final["trace_id"], without_steps)

    def _describe_traces(self, hot: pl.DataFrame, verdicts: pl.DataFrame, page: Page) -> pl.DataFrame:
        """Join each trace with its verdict, its summary, and the number of steps that are really stored."""
        traces = (
            hot.join(queries.page_summaries(self._store, page), on="trace_id", how="left")
            .join(verdicts.select("trace_id", "final", "kept", "run_version"), on="trace_id", how="left")
            .with_columns(pl.col("final").fill_null(False))
        )
        not_final = traces.filter(~pl.col("final"))
        first_batch = not_final.select(pl.min_horizontal("hot_batch", "first_batch").min()).item()
        return traces.join(queries.page_steps(self._store, page, first_batch), on="trace_id", how="left")

    def _publish_again(self, traces: pl.DataFrame) -> None:
        """Publish these traces' batches again, so that the tracker and then the sampler process them."""
        batch_ids = traces["batches"].explode().drop_nulls().unique().sort()
        for batch_id, rows in queries.count_steps_by_batch(self._store, batch_ids).items():
            publish(self._store, batch_id, {Stream.SPANS: rows})
        _REPAIRED.inc(len(traces))


def _count_swept_spans(traces: pl.DataFrame, now_final: pl.Series, without_steps: list[str]) -> None:
    """Count each of the page's spans in the metrics as kept, expired or carried."""
    has_no_steps = pl.col("trace_id").is_in(pl.Series(without_steps, dtype=pl.String).implode())
    leaves = (
        pl.col("final") | pl.col("trace_id").is_in(now_final.implode()) | has_no_steps | _HAS_ONLY_LOG_EVENTS
    )
    kept = pl.col("kept").fill_null(False) | has_no_steps
    count_spans(SpanStage.KEPT, int(traces.filter(leaves & kept)["hot_spans"].sum()))
    count_spans(SpanStage.EXPIRED, int(traces.filter(leaves & ~kept)["hot_spans"].sum()))
    _CARRIED.inc(int(traces.filter(~leaves)["hot_spans"].sum()))
