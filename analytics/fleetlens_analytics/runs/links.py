"""The job that links facts across traces: copies of a model call, and scores that name only a response id."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import polars as pl
from msgspec.structs import replace

from fleetlens_analytics.runs.copies import Call, find_copies
from fleetlens_analytics.runs.second_records import REMEMBERED, SecondRecords
from fleetlens_core.clock import nanoseconds
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.model.note import COPY, WHOLE_TRACE, Note
from fleetlens_core.model.score import Score
from fleetlens_core.model.slots import ALL_SLOTS, TURN, Slots
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.scores import latest_unlinked_scores, publish_scores, unlinked_scores_in_batches
from fleetlens_core.queries.steps import (
    coding_agent_traces,
    coding_agent_traces_between,
    latest_llm_calls,
    llm_calls_by_response,
    llm_calls_in_batches,
)
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Batches, Feed, Stream

_MAX_CALLS = 200_000  # about 35 MB. A copy is exported within seconds of its original.
_MAX_FRAME_CHUNKS = 64
_MAX_CALLS_OF_A_SHARE = 1_000_000
_MAX_ROWS_PER_TICK = 50_000
_MAX_SCORES = 100_000
_MAX_CALLS_PER_RESPONSE = 20  # the candidates for a score whose response id was reused


class Linker:
    """Reads new model calls, and new scores that have no trace id.

    It writes a `COPY` note for each copied call or trace, and writes each score again with its trace id. In
    memory it holds the latest calls and unlinked scores, which it reads back after a restart.

    A call may match one in any slot, so dividing the calls among replicas would make each replica read them
    all. Instead replicas take turns by time. Each links all batches that were published in its turns, and
    starts a turn as it would after a restart.
    """

    name = "links"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, slots: Slots = ALL_SLOTS) -> None:
        self._slots = slots
        self._settings = settings
        self._store = store
        self._feed = Feed(store, Stream.SPANS, self.name, slots)
        # A fleet that needs several replicas makes more calls in the seconds between a call and its copy.
        self._max_calls = min(int(_MAX_CALLS / (slots.fraction or 1)), _MAX_CALLS_OF_A_SHARE)
        self._calls: pl.DataFrame | None = None
        self._scores: dict[str, list[Score]] = {}
        """Unlinked scores by response id, oldest first."""
        self._score_count = 0
        self._second_records = SecondRecords()

    def tick(self) -> bool:
        # The feed counts only a share of each batch's rows, but this job reads all of them or none.
        polled = self._feed.poll(int(_MAX_ROWS_PER_TICK * self._slots.fraction))
        for is_own, group in groupby(polled, lambda batch: self._slots.has_turn(batch.published_at)):
            if is_own:
                batches = Batches(group)
                self._link(batches.ids, self._restore(batches) if self._calls is None else self._calls)
                self._mark_second_records(batches.ids)
            else:  # what is in memory lacks these batches
                self._calls = None
        self._feed.commit()
        return self._feed.behind

    def _mark_second_records(self, batch_ids: list[str]) -> None:
        traces = coding_agent_traces(self._store, batch_ids, list(CODING_AGENTS))
        notes = [
            Note(trace_id=copy, kind=COPY, key=WHOLE_TRACE, value={"of": original})
            for copy, original in self._second_records.find(traces, self._store.clock.now()).items()
        ]
        publish_notes(self._store, notes)

    def _link(self, batch_ids: list[str], known: pl.DataFrame) -> None:
        new = llm_calls_in_batches(self._store, batch_ids)
        scores = unlinked_scores_in_batches(self._store, batch_ids)
        if new.height:
            known = pl.concat([known, new]) if known.height else new
            notes = [
                Note(trace_id=copy.trace_id, kind=COPY, key=copy.span_id, value={"of": original.trace_id})
                for copy, original in find_copies(known, new).items()
            ]
            publish_notes(self._store, notes)
        awaited = set(new["response_id"]) & self._scores.keys() if self._scores and new.height else set()
        to_link = [*scores, *(score for response_id in awaited for score in self._scores[response_id])]
        if to_link:
            publish_scores(self._store, list(self._with_trace_ids(to_link, known)))
        self._remember(scores)
        known = known.tail(self._max_calls)
        self._calls = known.rechunk() if known.n_chunks() > _MAX_FRAME_CHUNKS else known

    def _restore(self, batches: Batches) -> pl.DataFrame:
        """Read into memory what came before these batches, and return its latest calls."""
        store, since, until = self._store, batches[0].published_at, self._feed.reached
        self._scores, self._score_count = {}, 0
        scores_since = store.clock.now() - nanoseconds(self._settings.retention.steps)
        self._remember(latest_unlinked_scores(store, scores_since, _MAX_SCORES))
        self._second_records = SecondRecords()
        earlier = coding_agent_traces_between(store, since - REMEMBERED, until, list(CODING_AGENTS))
        self._second_records.remember(earlier, store.clock.now())
        period = nanoseconds(self._settings.sampling.hot_window) if self._slots == ALL_SLOTS else TURN
        return latest_llm_calls(store, since - period, until, self._max_calls)

    def _remember(self, scores: Sequence[Score]) -> None:
        """Keep scores even after they are linked, because the call that was found may be only a copy."""
        for score in scores:
            self._scores.setdefault(score.response_id, []).append(score)
        self._score_count += len(scores)
        if (excess := self._score_count - _MAX_SCORES) > 0:
            for response_id in list(self._scores)[: 1 + len(self._scores) // 10 + excess]:
                self._score_count -= len(self._scores.pop(response_id))

    def _with_trace_ids(self, scores: Sequence[Score], known: pl.DataFrame) -> Iterator[Score]:
        """Yield a linked score for each call that a score refers to. Look in memory, then in the store."""
        wanted = {score.response_id for score in scores}
        frames = []
        if known.height:
            recent = known.filter(pl.col("response_id").is_in(list(wanted)))
            frames.append(recent.group_by("response_id").tail(_MAX_CALLS_PER_RESPONSE).select(Call._fields))
            wanted -= set(recent["response_id"])
        frames += llm_calls_by_response(self._store, wanted, _MAX_CALLS_PER_RESPONSE)
        calls: dict[str, list[Call]] = defaultdict(list)
        for frame in frames:
            for call in map(Call._make, frame.iter_rows()):
                calls[call.response_id].append(call)
        for score in scores:
            for call in _scored_calls(score, calls[score.response_id]):
                yield replace(score, trace_id=call.trace_id, span_id=call.span_id)


def _scored_calls(score: Score, candidates: Sequence[Call]) -> list[Call]:
    """Return the call that the score refers to, once for each trace that recorded the call.

    If the response id was reused, the score refers to the last call that started before it.
    """
    if not candidates:
        return []
    before = [call for call in candidates if call.started_at <= score.scored_at]
    scored = max(before, key=_by_start) if before else min(candidates, key=_by_start)
    other_records = [
        call
        for call in candidates
        if call.started_at <= scored.ended_at
        and scored.started_at <= call.ended_at
        and (call.instrumentation != scored.instrumentation or call.lone != scored.lone)
    ]
    return list({call.trace_id: call for call in (*other_records, scored)}.values())


def _by_start(call: Call) -> tuple[int, str]:
    return call.started_at, call.span_id
