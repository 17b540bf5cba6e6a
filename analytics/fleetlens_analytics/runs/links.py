"""Joins what no one trace can: copies of a call, and scores that name only a response."""

from collections.abc import Iterator, Sequence

import polars as pl
from msgspec.structs import replace

from fleetlens_analytics.runs.assemble import COPY
from fleetlens_analytics.runs.copies import CALL_COLUMNS, Call, find_copies
from fleetlens_core.clock import nanoseconds
from fleetlens_core.model.note import Note
from fleetlens_core.model.score import Score
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values, in_chunks
from fleetlens_core.store.feeds import Feed, Stream, batch_floor, write_batch

_MOST_CALLS = 200_000  # about 35 MB; a copy is exported within seconds of its original
_MOST_CHUNKS = 64
_MOST_SCORES = 100_000
_MOST_USES = 20  # of one response id, looked at when choosing the call that a score means


class Linker:
    """Its memory is a cache of the latest calls and unaddressed scores, read again after a restart."""

    name = "links"
    interval = 1.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._feed = Feed(store, Stream.SPANS, self.name)
        self._calls: pl.DataFrame | None = None
        self._scores: dict[str, list[Score]] = {}
        self._held = 0

    def tick(self) -> bool:
        if manifests := self._feed.poll():
            self._link([manifest.batch_id for manifest in manifests])
        self._feed.commit()
        return self._feed.behind

    def _link(self, batch_ids: list[str]) -> None:
        known = self._resume() if self._calls is None else self._calls
        where, values = "batch_id IN {ids:Array(String)}", {"ids": batch_ids}
        new = self._read_calls(where, values)
        scores = self._store.select(Score, f"FROM scores WHERE trace_id = '' AND {where}", values)
        if new.height:
            known = pl.concat([known, new]) if known.height else new
            notes = [
                Note(trace_id=copy.trace_id, kind=COPY, key=copy.span_id, value={"of": original.trace_id})
                for copy, original in find_copies(known, new).items()
            ]
            write_batch(self._store, Stream.SPANS, "notes", notes)
        awaited = set(new["response_id"]) & self._scores.keys() if self._scores and new.height else set()
        due = [*scores, *(score for response_id in awaited for score in self._scores[response_id])]
        if due:
            write_batch(self._store, Stream.SPANS, "scores", list(self._addressed(due, known)))
        self._hold(scores)
        known = known.tail(_MOST_CALLS)
        self._calls = known.rechunk() if known.n_chunks() > _MOST_CHUNKS else known

    def _resume(self) -> pl.DataFrame:
        now = self._store.clock.now()
        latest = "batch_id >= {floor:String} ORDER BY batch_id DESC LIMIT {most:UInt32}"
        floor = batch_floor(now - nanoseconds(self._settings.retention.steps))
        values = {"floor": floor, "most": _MOST_SCORES}
        self._hold(self._store.select(Score, f"FROM scores WHERE trace_id = '' AND {latest}", values)[::-1])
        floor = batch_floor(now - nanoseconds(self._settings.sampling.hot_window))
        return self._read_calls(latest, {"floor": floor, "most": _MOST_CALLS}).reverse()

    def _read_calls(self, clauses: str, values: Values) -> pl.DataFrame:
        calls = self._store.frame(
            f"SELECT {CALL_COLUMNS} FROM steps WHERE kind = 'llm' AND {clauses}", values
        )
        return calls.with_columns(pl.col("lone").cast(pl.Boolean)) if calls.height else calls

    def _hold(self, scores: Sequence[Score]) -> None:
        """A score stays after it is placed: the call that it found may turn out to be a copy."""
        for score in scores:
            self._scores.setdefault(score.response_id, []).append(score)
        self._held += len(scores)
        if self._held > _MOST_SCORES:
            for response_id in list(self._scores)[: 1 + len(self._scores) // 10 + self._held - _MOST_SCORES]:
                self._held -= len(self._scores.pop(response_id))

    def _addressed(self, scores: Sequence[Score], known: pl.DataFrame) -> Iterator[Score]:
        wanted = {score.response_id for score in scores}
        uses: dict[str, list[Call]] = {}

        def add(calls: pl.DataFrame) -> None:
            for call in map(Call._make, calls.iter_rows()):
                uses.setdefault(call.response_id, []).append(call)

        if known.height:
            recent = known.filter(pl.col("response_id").is_in(list(wanted)))
            add(recent.group_by("response_id").tail(_MOST_USES).select(Call._fields))
        older = (
            f"response_id IN {{ids:Array(String)}} ORDER BY ended_at DESC LIMIT {_MOST_USES} BY response_id"
        )
        for ids in in_chunks(wanted - uses.keys(), 400):  # an id can be 256 characters long
            add(self._read_calls(older, {"ids": ids}))
        for score in scores:
            for call in _meant(score, uses.get(score.response_id, [])):
                yield replace(score, trace_id=call.trace_id, span_id=call.span_id)


def _meant(score: Score, uses: Sequence[Call]) -> list[Call]:
    """Where an id was reused, a score is of the last call before it, in each trace that recorded that."""
    if not uses:
        return []
    before = [call for call in uses if call.started_at <= score.scored_at]
    meant = max(before, key=_by_start) if before else min(uses, key=_by_start)
    records = [
        call
        for call in uses
        if call.started_at <= meant.ended_at
        and meant.started_at <= call.ended_at
        and (call.instrumentation != meant.instrumentation or call.lone != meant.lone)
    ]
    return list({call.trace_id: call for call in (*records, meant)}.values())


def _by_start(call: Call) -> tuple[int, str]:
    return call.started_at, call.span_id
