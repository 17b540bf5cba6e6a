"""Rebuilds what can be rebuilt after a damaged part has been set aside."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import polars as pl

from fleetlens_analytics.health import damage
from fleetlens_core.clock import DAY, HOUR, nanoseconds
from fleetlens_core.model.health import Damage
from fleetlens_core.model.note import REBUILD, Note, Rebuild
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import LOOKBACK, Stream, TableFeed, publish_lost, write_batch

_LOG = logging.getLogger(__name__)
_SLOW = {"max_execution_time": 1800}
_TRACES_PER_PAGE = 100_000
_TRACES_PER_TICK = 5000  # so that live traces do not wait long behind the rebuilt ones

_INDEXED = (
    "FROM trace_index WHERE first_seen >= {start:Int64} AND first_seen < {end:Int64}"
    " AND inserted_at <= {found_at:Int64} AND trace_id > {after:String} AND trace_id <= {last:String}"
)
_OF_PAGE = f"trace_id IN (SELECT trace_id {_INDEXED})"


@dataclass(frozen=True)
class _Page:
    rebuilds: dict[str, Rebuild]
    lost: int = 0


class Repair:
    """Reads `damage` and the tables that survived. Writes manifests, index rows and `REBUILD` notes.

    The tracker makes the summaries and findings, as it did the first time. This job only tells it which.
    """

    name = "repair"
    interval = 5.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._damage = TableFeed(store, "damage")
        self._work: Iterator[None] | None = None

    def tick(self) -> bool:
        # After an error the repair starts again, which does no harm.
        work, self._work = self._work or self._next_repair(), None
        if work and next(work, False) is None:
            self._work = work
        return False

    def _next_repair(self) -> Iterator[None] | None:
        if not self._damage.poll():
            return None
        if not (waiting := damage.unrepaired(self._store)):
            self._damage.commit()
            return None
        ready = [each for each in waiting if not self._is_attached(each)]
        return self._repair(ready) if ready else None

    def _is_attached(self, found: Damage) -> bool:
        """A part is recorded just before it is detached. Only one that ClickHouse detached has no count."""
        return found.rows is not None and bool(
            self._store.scalar(
                "SELECT count() FROM system.parts WHERE database = currentDatabase()"
                " AND table = {table:String} AND name = {name:String} AND active",
                {"table": found.place, "name": found.file},
            )
        )

    def _repair(self, waiting: list[Damage]) -> Iterator[None]:
        """Pauses after each group of notes."""
        groups: dict[tuple[str, str], list[Damage]] = {}
        # The index and the manifests go first, because the other repairs rely on them.
        for each in sorted(waiting, key=lambda each: each.place in damage.REBUILT_FROM_STEPS):
            groups.setdefault((each.place, each.partition), []).append(each)
        for parts in groups.values():
            found = parts[-1]  # it gets the counts, which cannot be divided between the parts
            if found.place == "trace_index":
                self._rebuild_index()
            elif found.place == "batches":
                for stream in Stream:
                    publish_lost(self._store, stream, min(p.read_until.get(stream, 0) for p in parts))
            elif found.place in damage.REBUILT_FROM_STEPS:
                yield from self._ask_tracker(found)
            for each in parts:
                each.repaired, each.version = True, 1
            damage.record(self._store, parts)
            _LOG.warning(
                "Finished the repair of the table %s. Traces rebuilt from steps: %d. Traces lost: %d.",
                found.place,
                found.rebuilt_traces,
                found.lost_traces,
            )

    def _rebuild_index(self) -> None:
        self._store.command(
            "INSERT INTO trace_index (trace_id, first_seen, inserted_at)"
            f" SELECT trace_id, min(first_seen), {self._store.insert_time()} FROM summaries"
            " WHERE trace_id NOT IN (SELECT trace_id FROM trace_index) GROUP BY trace_id",
            limits=_SLOW,
        )

    def _ask_tracker(self, found: Damage) -> Iterator[None]:
        rebuilt = lost = 0
        for page in self._stale_summaries(found) if found.place == "summaries" else self._lost_findings():
            lost += page.lost
            notes = [
                Note(trace_id=trace_id, kind=REBUILD, value=msgspec.to_builtins(rebuild))
                for trace_id, rebuild in page.rebuilds.items()
            ]
            for start in range(0, len(notes), _TRACES_PER_TICK):
                group = notes[start : start + _TRACES_PER_TICK]
                write_batch(self._store, Stream.SPANS, "notes", group)
                rebuilt += len(group)
                if len(notes) >= _TRACES_PER_TICK:
                    yield
        found.rebuilt_traces, found.lost_traces = rebuilt, lost

    def _stale_summaries(self, found: Damage) -> Iterator[_Page]:
        """The traces of the part's day whose summary is missing, or may be an earlier version."""
        day = int(found.partition) * DAY
        if day + DAY < found.found_at - nanoseconds(self._settings.retention.runs):
            return
        for start in range(day, day + DAY, HOUR):
            values: dict[str, Any] = {"start": start, "end": start + HOUR, "found_at": found.found_at}
            after = ""
            while len(
                ids := self._store.frame(
                    f"SELECT DISTINCT trace_id {_INDEXED} ORDER BY trace_id LIMIT {_TRACES_PER_PAGE}",
                    {**values, "after": after, "last": "g"},
                    _SLOW,
                )
            ):
                values |= {"after": after, "last": ids["trace_id"][-1]}
                yield self._stale_among(ids, values)
                after = values["last"]

    def _stale_among(self, ids: pl.DataFrame, values: dict[str, Any]) -> _Page:
        store = self._store
        summaries = store.frame(
            "SELECT trace_id, inserted_at AS summarised_at, spans, state = 'open' AS is_open"
            f" FROM summaries FINAL WHERE hour = intDiv({{start:Int64}}, {HOUR}) AND {_OF_PAGE}",
            values,
            _SLOW,
        )
        steps = store.frame(
            "SELECT trace_id, uniqExactIf(span_id, kind != 'log') AS stored_spans,"
            " min(toString(batch_id)) AS first_batch, max(toString(batch_id)) AS last_batch,"
            " max(inserted_at) AS last_seen,"
            " max(kind != 'log' AND (parent_span_id = '' OR parent_remote)) AS rooted"
            f" FROM steps WHERE inserted_at >= {{start:Int64}} - {LOOKBACK} AND {_OF_PAGE} GROUP BY trace_id",
            values,
            _SLOW,
        )
        facts = store.frame(
            "SELECT trace_id, max(inserted_at) AS last_fact FROM ("
            f"SELECT trace_id, inserted_at FROM scores WHERE {_OF_PAGE} UNION ALL"
            f" SELECT trace_id, inserted_at FROM notes WHERE {_OF_PAGE} AND kind != '{REBUILD}'"
            ") GROUP BY trace_id",
            values,
            _SLOW,
        )
        traces = ids
        for frame in (summaries, steps, facts):
            traces = traces.join(frame, on="trace_id", how="left")
        # Steps expire a day at a time. If this hour's are gone, what is left is only the end of a trace.
        oldest_step = store.scalar("SELECT min(inserted_at) FROM steps")
        has_steps = (pl.col("stored_spans").fill_null(0) > 0) & (oldest_step < values["end"])
        missing = pl.col("summarised_at").is_null()
        stale = (
            pl.col("is_open").cast(pl.Boolean)
            | (pl.col("stored_spans") > pl.col("spans"))
            | (pl.max_horizontal("last_seen", "last_fact") > pl.col("summarised_at"))
            # The tracker has already written it again, perhaps from only its latest steps.
            | (pl.col("summarised_at") >= values["found_at"])
        )
        wanted = traces.with_columns(has_steps=has_steps).filter((missing & has_steps) | (~missing & stale))
        rebuilds = {row["trace_id"]: self._rebuild(row, values["found_at"]) for row in wanted.to_dicts()}
        return _Page(rebuilds, lost=len(traces.filter(missing & ~has_steps)))

    def _rebuild(self, trace: dict[str, Any], found_at: int) -> Rebuild:
        if not trace["has_steps"]:
            return Rebuild()
        sampling = self._settings.sampling
        closed_at = trace["last_seen"] + nanoseconds(
            sampling.settle if trace["rooted"] else sampling.idle_timeout
        )
        return Rebuild(
            first_batch=trace["first_batch"],
            last_batch=trace["last_batch"],
            last_seen=trace["last_seen"],
            first_closed=closed_at if closed_at < found_at else 0,
        )

    def _lost_findings(self) -> Iterator[_Page]:
        """The findings that a summary lists and the table lacks."""
        after = ""
        while rows := self._store.rows(
            "SELECT trace_id, groupArray(finding_id), any(first_seen) FROM ("
            "SELECT trace_id, first_seen, arrayJoin(finding_ids) AS finding_id FROM summaries FINAL"
            " WHERE trace_id > {after:String} AND inserted_at > {kept_since:Int64}"
            ") WHERE finding_id NOT IN (SELECT id FROM findings)"
            f" GROUP BY trace_id ORDER BY trace_id LIMIT {_TRACES_PER_PAGE}",
            {
                "after": after,
                "kept_since": self._store.now() - nanoseconds(self._settings.retention.findings),
            },
            _SLOW,
        ):
            oldest_step = self._store.scalar("SELECT min(inserted_at) FROM steps") or self._store.now()
            rebuilds = {
                trace_id: Rebuild(lost_findings=finding_ids)
                for trace_id, finding_ids, first_seen in rows
                if first_seen >= oldest_step
            }
            yield _Page(rebuilds, lost=len(rows) - len(rebuilds))
            after = rows[-1][0]
