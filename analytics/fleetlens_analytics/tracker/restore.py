"""Reads traces back from the store. The tracker's memory is only a cache."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from fleetlens_analytics.tracker.cache import TrackedTrace
from fleetlens_core.model.note import REBUILD, Note, Rebuild
from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import Slots
from fleetlens_core.model.step import Step
from fleetlens_core.queries.findings import findings_of_traces
from fleetlens_core.queries.notes import notes_of_traces
from fleetlens_core.queries.scores import scores_of_traces
from fleetlens_core.queries.steps import steps_of_runs
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.trace_index import (
    count_indexed_traces,
    first_seen_times,
    stored_trace_ids,
)
from fleetlens_core.store import Store

# The Bloom filter is an array of 64-bit words. Each id sets a few bits in one word.
_BITS_PER_ID = 5
_IDS_PER_WORD = 3  # when the filter is this full, under 1% of new ids are mistaken for known ids
_MIN_WORDS = 1 << 18
_MAX_WORDS = 1 << 25  # 256 MB, for 100 million ids. With more ids, mistakes become more common.


def restore(store: Store, trace_ids: Sequence[str], now: int) -> dict[str, TrackedTrace]:
    """Return a trace for each id. The trace is empty if the store has nothing for that id."""
    traces = {trace_id: TrackedTrace(trace_id) for trace_id in trace_ids}
    first_seen = first_seen_times(store, trace_ids)
    for trace_id, seen_at in first_seen.items():
        traces[trace_id].first_seen, traces[trace_id].indexed = seen_at, True

    runs = list(read_summaries(store, first_seen).values())
    for step in _steps_in_arrival_order(store, runs):
        traces[step.trace_id].add_step(step, 0)
    for run in runs:
        trace = traces[run.trace_id]
        trace.summary = run
        trace.steps_expired = len(trace.spans) < run.spans
        # Extra spans mean that a slow insert landed between the summary's first and last batch. Treat them
        # as just arrived, so that the trace reopens.
        trace.last_seen = now if len(trace.spans) > run.spans else run.last_seen

    for score in scores_of_traces(store, trace_ids):
        traces[score.trace_id].add_score(score)
    for note in notes_of_traces(store, trace_ids):
        traces[note.trace_id].add_note(note)

    # Summaries do not list the findings that other jobs made, and the tracker must not withdraw those.
    own = {finding_id for run in runs for finding_id in run.finding_ids}
    for finding in findings_of_traces(store, [run.trace_id for run in runs if run.finding_ids]):
        if finding.id in own:
            traces[finding.trace_id].findings[finding.id] = finding
    return traces


def reload_steps(store: Store, traces: Sequence[TrackedTrace]) -> None:
    """Read back the steps that these traces released to save memory."""
    by_id = {trace.id: trace for trace in traces}
    ranges = [Run(trace_id=t.id, first_batch=t.first_batch, last_batch=t.last_batch) for t in traces]
    steps = _steps_in_arrival_order(store, ranges)
    for trace in traces:
        trace.released_steps = 0
    for step in steps:
        by_id[step.trace_id].add_step(step, 0)
    for trace in traces:
        if (run := trace.summary) and len(trace.spans) < run.spans:
            trace.steps_expired = True


def apply_rebuild_notes(store: Store, traces: Mapping[str, TrackedTrace], notes: Sequence[Note]) -> None:
    """Rebuild traces whose stored rows were damaged. They keep their times, and do not count as new runs."""
    rebuilds = {note.trace_id: msgspec.convert(note.value, Rebuild) for note in notes if note.kind == REBUILD}
    ranges = [
        Run(trace_id=trace_id, first_batch=rebuild.first_batch, last_batch=rebuild.last_batch)
        for trace_id, rebuild in rebuilds.items()
        if rebuild.first_batch
    ]
    for step in _steps_in_arrival_order(store, ranges):
        traces[step.trace_id].add_step(step, rebuilds[step.trace_id].last_seen)
    for trace_id, rebuild in rebuilds.items():
        trace = traces[trace_id]
        for finding_id in rebuild.lost_findings:
            trace.findings.pop(finding_id, None)
        if rebuild.first_closed and trace.spans:
            summary = trace.summary or Run(trace_id=trace_id)
            summary.first_closed = summary.first_closed or rebuild.first_closed
            trace.summary = summary


def _steps_in_arrival_order(store: Store, runs: Sequence[Run]) -> list[Step]:
    return sorted(steps_of_runs(store, runs), key=lambda step: step.batch_id)


class KnownTraces:
    """The trace ids that the store may already hold, so that a new trace needs no look-up.

    This is a blocked Bloom filter. It never misses a known id, and a false match costs only a look-up.
    """

    def __init__(self, store: Store, slots: Slots) -> None:
        stored = count_indexed_traces(store, slots)
        wanted = 2 * stored // _IDS_PER_WORD
        self._words = np.zeros(min(max(wanted, _MIN_WORDS), _MAX_WORDS), np.uint64)
        self._room = max(len(self._words) * _IDS_PER_WORD, 2 * stored) - stored
        for page in stored_trace_ids(store, slots):
            self._set(page)

    @property
    def full(self) -> bool:
        """True when the filter should be rebuilt. Rebuilding also drops the ids that have expired."""
        return bool(self._room < 0)

    def add(self, trace_ids: Sequence[str]) -> None:
        if trace_ids:
            self._room -= len(trace_ids)
            self._set(pl.Series(trace_ids, dtype=pl.String))

    def among(self, trace_ids: Sequence[str]) -> list[str]:
        """Return those of the ids that the store may hold."""
        if not trace_ids:
            return []
        words, bits = self._locate(pl.Series(trace_ids, dtype=pl.String))
        return [trace_ids[at] for at in np.flatnonzero(self._words[words] & bits == bits).tolist()]

    def _set(self, trace_ids: pl.Series) -> None:
        np.bitwise_or.at(self._words, *self._locate(trace_ids))

    def _locate(self, trace_ids: pl.Series) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Return each id's word index, from the high half of its hash, and its bits, from the low half."""
        hashes = trace_ids.hash().to_numpy()
        bits = np.zeros(len(hashes), np.uint64)
        for n in range(_BITS_PER_ID):
            bits |= np.uint64(1) << (hashes >> np.uint64(6 * n) & np.uint64(63))
        return (hashes >> np.uint64(32)) % np.uint64(len(self._words)), bits
