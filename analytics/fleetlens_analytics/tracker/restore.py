"""Rebuild traces from the store: the tracker's memory is only a cache."""

from collections.abc import Mapping, Sequence

import msgspec

from fleetlens_analytics.tracker.trace import Trace
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.note import REBUILD, Note, Rebuild
from fleetlens_core.model.run import Run
from fleetlens_core.model.score import Score
from fleetlens_core.queries import lookup
from fleetlens_core.store import Store, in_chunks

_OF_TRACES = "WHERE trace_id IN {ids:Array(String)}"
_NEWEST = "ORDER BY batch_id DESC LIMIT 100000 BY trace_id"


def restore(store: Store, trace_ids: Sequence[str], now: int) -> dict[str, Trace]:
    """A `Trace` for each id, empty where the store knows nothing of it."""
    traces = {trace_id: Trace(trace_id) for trace_id in trace_ids}
    keys = lookup.first_seen(store, trace_ids)
    for trace_id, first_seen in keys.items():
        traces[trace_id].first_seen, traces[trace_id].indexed = first_seen, True

    runs = lookup.summaries(store, keys).values()
    for step in sorted(lookup.steps(store, runs), key=lambda step: step.batch_id):
        traces[step.trace_id].add_step(step, 0)
    for run in runs:
        trace = traces[run.trace_id]
        trace.written = run
        trace.frozen = len(trace.spans) < run.spans
        # More spans than were summarised: a slow batch has landed inside the trace's range.
        trace.last_seen = now if len(trace.spans) > run.spans else run.last_seen

    for ids in in_chunks(trace_ids):
        for score in store.select(Score, f"FROM scores {_OF_TRACES} {_NEWEST}", {"ids": ids}):
            traces[score.trace_id].add_score(score)
        for note in store.select(Note, f"FROM notes {_OF_TRACES} {_NEWEST}", {"ids": ids}):
            traces[note.trace_id].add_note(note)

    # A fleet-wide job's findings are not among a summary's, and are not the tracker's to withdraw.
    own = {finding_id for run in runs for finding_id in run.finding_ids}
    for ids in in_chunks(run.trace_id for run in runs if run.finding_ids):
        for finding in store.select(Finding, f"FROM findings FINAL {_OF_TRACES}", {"ids": ids}):
            if finding.id in own:
                traces[finding.trace_id].findings[finding.id] = finding
    return traces


def reload_steps(store: Store, traces: Sequence[Trace]) -> None:
    """Bring back the steps that these traces released."""
    by_id = {trace.id: trace for trace in traces}
    ranges = [Run(trace_id=t.id, first_batch=t.first_batch, last_batch=t.last_batch) for t in traces]
    steps = lookup.steps(store, ranges)
    for trace in traces:
        trace.released = 0
    for step in sorted(steps, key=lambda step: step.batch_id):
        by_id[step.trace_id].add_step(step, 0)
    for trace in traces:
        trace.frozen = trace.frozen or ((run := trace.written) is not None and len(trace.spans) < run.spans)


def rebuild(store: Store, traces: Mapping[str, Trace], notes: Sequence[Note]) -> None:
    """Act on `REBUILD` notes. The traces get their original times, so they do not count as new runs."""
    asked = {note.trace_id: msgspec.convert(note.value, Rebuild) for note in notes if note.kind == REBUILD}
    ranges = [
        Run(trace_id=trace_id, first_batch=each.first_batch, last_batch=each.last_batch)
        for trace_id, each in asked.items()
        if each.first_batch
    ]
    for step in sorted(lookup.steps(store, ranges), key=lambda step: step.batch_id):
        traces[step.trace_id].add_step(step, asked[step.trace_id].last_seen)
    for trace_id, each in asked.items():
        trace = traces[trace_id]
        for finding_id in each.lost_findings:
            trace.findings.pop(finding_id, None)
        if each.first_closed and trace.spans:
            written = trace.written or Run(trace_id=trace_id)
            written.first_closed = written.first_closed or each.first_closed
            trace.written = written
