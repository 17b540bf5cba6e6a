"""Rebuilds what can be rebuilt after a damaged part has been detached, and describes the outcome."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from fleetlens_core.clock import DAY, HOUR, nanoseconds
from fleetlens_core.model.health import SPOOL, Damage, DamagedPlace
from fleetlens_core.model.note import REBUILD, Note, Rebuild
from fleetlens_core.queries import damage
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.repair import (
    Remedy,
    missing_findings,
    rebuild_trace_index,
    remedy_for,
    traces_of_hour,
)
from fleetlens_core.queries.steps import oldest_step_time
from fleetlens_core.queries.system_tables import is_active_part
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import Stream, TableFeed, publish_lost
from fleetlens_core.text import plural

_LOG = logging.getLogger(__name__)
_TRACES_PER_TICK = 5000  # so that live traces do not wait long behind the ones being rebuilt
_DONE_BY_TRACKER = (Remedy.REBUILD_SUMMARIES, Remedy.REBUILD_FINDINGS)
_OUTCOMES = {
    Remedy.REBUILD_INDEX: "The rows have been rebuilt from the summaries.",
    Remedy.REPUBLISH_BATCHES: "Work that was waiting has been queued again.",
    Remedy.READ_AGAIN: "No data was lost, but some work may be repeated.",
    Remedy.NOT_NEEDED: "Fleetlens does not need those rows.",
    Remedy.IMPOSSIBLE: "Fleetlens cannot rebuild those rows.",
}


@dataclass(frozen=True)
class _Page:
    """One page of the traces that were affected."""

    rebuilds: dict[str, Rebuild]
    lost: int
    """The number of traces that cannot be rebuilt, because their steps have expired."""


class Repair:
    """Reads unrepaired `Damage` rows and the surviving tables. Writes manifests, index rows and notes.

    This job does not rebuild summaries or findings itself. It writes a `REBUILD` note for each affected
    trace, and the tracker then analyses the trace again.

    Holds in memory the repair in progress, as a generator that does one tick's work each time it is resumed.
    """

    name = "repair"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._feed = TableFeed(store, damage.TABLE)
        self._in_progress: Iterator[bool] | None = None

    def tick(self) -> bool:
        # If the work raises, `_in_progress` stays None and the repair starts again, which is harmless.
        work, self._in_progress = self._in_progress or self._next_repair(), None
        if work and next(work, False):
            self._in_progress = work
        return False

    def _next_repair(self) -> Iterator[bool] | None:
        if not self._feed.poll():
            return None
        if not (unrepaired := damage.unrepaired(self._store)):
            self._feed.commit()
            return None
        ready = [each for each in unrepaired if not self._is_still_attached(each)]
        return self._repair(ready) if ready else None

    def _is_still_attached(self, found: Damage) -> bool:
        """Return True if `PartCheck` has recorded the part but has not detached it yet."""
        detached_by_clickhouse = found.rows is None
        return not detached_by_clickhouse and is_active_part(self._store, found.place, found.file)

    def _repair(self, unrepaired: list[Damage]) -> Iterator[bool]:
        """Do the repairs, and yield True whenever the rest should wait for the next tick."""
        by_partition: dict[tuple[str, str], list[Damage]] = {}
        # The index and the manifests are repaired first, because the tracker needs them.
        for each in sorted(unrepaired, key=lambda each: remedy_for(each.place) in _DONE_BY_TRACKER):
            by_partition.setdefault((each.place, each.partition), []).append(each)
        for parts in by_partition.values():
            found = parts[-1]  # the counts of traces cannot be split between parts, so this one gets them all
            match remedy_for(found.place):
                case Remedy.REBUILD_INDEX:
                    rebuild_trace_index(self._store)
                case Remedy.REPUBLISH_BATCHES:
                    for stream in Stream:
                        publish_lost(self._store, stream, min(p.read_until.get(stream, 0) for p in parts))
                case Remedy.REBUILD_SUMMARIES:
                    yield from self._request_rebuilds(found, self._traces_needing_summaries(found))
                case Remedy.REBUILD_FINDINGS:
                    yield from self._request_rebuilds(found, self._traces_needing_findings())
            for each in parts:
                each.repaired, each.version = True, 1
            damage.insert(self._store, parts)
            _LOG.warning(
                "Finished the repair of the table %s. Traces rebuilt from steps: %d. Traces lost: %d.",
                found.place,
                found.rebuilt_traces,
                found.lost_traces,
            )

    def _request_rebuilds(self, found: Damage, pages: Iterator[_Page]) -> Iterator[bool]:
        rebuilt = lost = 0
        for page in pages:
            rebuilt += len(page.rebuilds)
            lost += page.lost
            notes = [
                Note(trace_id=trace_id, kind=REBUILD, value=msgspec.to_builtins(rebuild))
                for trace_id, rebuild in page.rebuilds.items()
            ]
            for chunk in in_chunks(notes, _TRACES_PER_TICK):
                publish_notes(self._store, chunk)
                if len(notes) >= _TRACES_PER_TICK:
                    yield True
        found.rebuilt_traces, found.lost_traces = rebuilt, lost

    def _traces_needing_summaries(self, found: Damage) -> Iterator[_Page]:
        """Yield the traces of the part's day whose summary is missing, or may be an older version."""
        day = int(found.partition) * DAY
        if day + DAY < found.found_at - nanoseconds(self._settings.retention.runs):
            return
        for hour in range(day, day + DAY, HOUR):
            for traces in traces_of_hour(self._store, hour, indexed_by=found.found_at):
                yield self._select_outdated(traces, hour, found.found_at)

    def _select_outdated(self, traces: pl.DataFrame, hour: int, found_at: int) -> _Page:
        # Steps expire a day at a time. If this hour's steps are gone, any that remain are only a trace's end.
        hour_has_steps = oldest_step_time(self._store) < hour + HOUR
        has_steps = (pl.col("stored_spans").fill_null(0) > 0) & hour_has_steps
        missing = pl.col("summarised_at").is_null()
        outdated = (
            pl.col("is_open").cast(pl.Boolean)
            | (pl.col("stored_spans") > pl.col("spans"))
            | (pl.max_horizontal("last_seen", "last_score_or_note") > pl.col("summarised_at"))
            # A summary that was written after the damage may be based on only the trace's latest steps.
            | (pl.col("summarised_at") >= found_at)
        )
        wanted = traces.with_columns(has_steps=has_steps).filter(
            (missing & has_steps) | (~missing & outdated)
        )
        rebuilds = {row["trace_id"]: self._rebuild_request(row, found_at) for row in wanted.to_dicts()}
        return _Page(rebuilds, lost=len(traces.filter(missing & ~has_steps)))

    def _rebuild_request(self, trace: dict[str, Any], found_at: int) -> Rebuild:
        if not trace["has_steps"]:
            return Rebuild()
        sampling = self._settings.sampling
        closes_after = sampling.settle if trace["has_root"] else sampling.idle_timeout
        closed_at = trace["last_seen"] + nanoseconds(closes_after)
        return Rebuild(
            first_batch=trace["first_batch"],
            last_batch=trace["last_batch"],
            last_seen=trace["last_seen"],
            first_closed=closed_at if closed_at < found_at else 0,
        )

    def _traces_needing_findings(self) -> Iterator[_Page]:
        store = self._store
        for rows in missing_findings(
            store, since=store.now() - nanoseconds(self._settings.retention.findings)
        ):
            oldest_step = oldest_step_time(store) or store.now()
            rebuilds = {
                trace_id: Rebuild(lost_findings=finding_ids)
                for trace_id, finding_ids, first_seen in rows
                if first_seen >= oldest_step
            }
            yield _Page(rebuilds, lost=len(rows) - len(rebuilds))


def describe_damage(damaged: DamagedPlace) -> str:
    """Return sentences for an alert or a page that say what was damaged and how much was recovered."""
    unit = "span" if damaged.place == SPOOL else "row"
    if damaged.uncounted_files == damaged.files:
        size = f"an unknown number of {unit}s"
    else:
        size = f"{'at least ' if damaged.uncounted_files else ''}{plural(damaged.rows, unit)}"
    if damaged.place == SPOOL:
        return (
            f"A collector could not load {size}, in {plural(damaged.files, 'spool file')}."
            " The files are kept in the set-aside folder of that collector's spool."
        )
    parts = plural(damaged.files, "damaged part")
    return f"The table {damaged.place} had {parts}, with {size}. {_describe_repair(damaged)}"


def _describe_repair(damaged: DamagedPlace) -> str:
    remedy = remedy_for(damaged.place)
    if not damaged.repaired:
        return "Fleetlens is rebuilding what it can."
    if remedy not in _DONE_BY_TRACKER:
        return _OUTCOMES[remedy]
    text = f"Rebuilt from steps: {plural(damaged.rebuilt_traces, 'trace')}."
    if damaged.lost_traces:
        text += f" Lost, because the steps have expired: {plural(damaged.lost_traces, 'trace')}."
    return f"{text} Findings about cohorts cannot be rebuilt." if remedy is Remedy.REBUILD_FINDINGS else text
