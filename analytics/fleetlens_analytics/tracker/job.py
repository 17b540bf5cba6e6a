"""The tracker job: read new batches, revise the traces that are due, and write the results."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from fleetlens_analytics.detectors.detector import Detector
from fleetlens_analytics.detectors.registry import DETECTORS, assess_run, extend_run
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_analytics.runs.clock_detection import ClockDetector
from fleetlens_analytics.runs.revision import Reviser, Revision
from fleetlens_analytics.runs.view import is_whole
from fleetlens_analytics.tracker.cache import Cache, TrackedTrace
from fleetlens_analytics.tracker.closing import Deadlines, IdleTimer
from fleetlens_analytics.tracker.restore import KnownTraces, apply_rebuild_notes, reload_steps, restore
from fleetlens_analytics.tracker.revision_queue import RevisionQueue
from fleetlens_core.job_gauges import JobGauge
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import COPY, VARIANT, Note
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.score import Score
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.queries.findings import insert_findings, publish_findings_after_crash
from fleetlens_core.queries.learned import refresh_learned
from fleetlens_core.queries.notes import notes_in_batches
from fleetlens_core.queries.scores import scores_in_batches
from fleetlens_core.queries.steps import steps_in_batches
from fleetlens_core.queries.stops import insert_stop_events
from fleetlens_core.queries.summaries import insert_summaries, open_traces, publish_summaries_after_crash
from fleetlens_core.queries.trace_index import index_traces
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import TRACKER, Batches, Feed, Stream, new_batch_id, progress, publish

MAX_ROWS_PER_TICK = 25_000
_MAX_CLOSINGS_PER_TICK = 10_000

_OPEN = JobGauge("fleetlens_open_traces", "Open traces that this replica is tracking.")
_UNWRITTEN = JobGauge(
    "fleetlens_unwritten_traces", "Traces whose summary does not yet show their latest spans."
)
_CACHED = JobGauge("fleetlens_tracker_cache_bytes", "Memory that counts towards analytics.cache_bytes.")


class Tracker:
    """Reads the steps, scores and notes of this replica's traces, and writes summaries, findings and stops.

    In memory it holds the open traces, their closing deadlines, the queue of traces to revise, and a filter
    of known trace ids. All of this is rebuilt from the store after a restart.

    If this process is also a collector, `spool_age` returns how many nanoseconds the oldest request in its
    spool has waited. A trace does not close while more of its spans may be waiting there.
    """

    name = TRACKER
    interval = 1.0

    def __init__(
        self,
        settings: Settings,
        store: Store,
        slots: Slots = ALL_SLOTS,
        *,
        detectors: Sequence[Detector] = DETECTORS,
        spool_age: Callable[[], int] = lambda: 0,
    ) -> None:
        self._settings = settings
        self._store = store
        self.spool_age = spool_age
        self._slots = slots
        self._feed = Feed(store, Stream.SPANS, TRACKER, slots)
        self._learned = Learned()
        self._clocks = ClockDetector(settings.analytics, store, self._learned)
        self._reviser = Reviser(
            settings,
            self._learned,
            self._clocks,
            partial(assess_run, detectors=detectors),
            partial(extend_run, detectors=detectors),
        )
        self._idle_timer = IdleTimer(settings.sampling, store.clock)
        self._deadlines = Deadlines()
        self._cache = Cache(settings.analytics.cache_bytes)
        self._queue = RevisionQueue(settings.analytics.routine_steps_per_second)
        self._known: KnownTraces | None = None
        self._needs_recovery = True
        self._poll_unfinished = False

    def tick(self) -> bool:
        try:
            return self._tick()
        except BaseException:  # a panic in a Rust library is not an Exception
            self._idle_timer.restart_grace_period()
            self._needs_recovery = True
            raise

    def _tick(self) -> bool:
        known = self._prepare()
        # When the cache is too full, read nothing new and write the waiting traces, so that they can be
        # evicted. But the commit below covers the last poll, so a poll that failed must be repeated first.
        flush = self._cache.overfull and not self._poll_unfinished
        if not flush:
            self._poll(known)
        now = self._feed.reached
        due = self._deadlines.due(self._idle_timer.read_until, _MAX_CLOSINGS_PER_TICK)
        for trace in self._enqueue(due, known, now).values():
            self._revise_whole_at_once(trace)
        traces = self._queue.take(now, flush=flush)
        self._revise(traces, known, now)
        self._cache.trim(unwritten=self._queue)
        self._feed.commit(durable_until=self._queue.oldest_change)
        _OPEN.set(len(self._deadlines))
        _UNWRITTEN.set(len(self._queue))
        _CACHED.set(self._cache.bytes)
        more_to_close = len(due) == _MAX_CLOSINGS_PER_TICK and bool(traces)
        return self._feed.behind or more_to_close or self._queue.more_due or flush or self._cache.overfull

    def _prepare(self) -> KnownTraces:
        """Recover from a restart or a failed tick, and return the filter of known trace ids."""
        if self._needs_recovery:
            # Publish the rows that were inserted just before a crash. A restored trace assumes that its
            # stored findings were already published, and would not write them again.
            since = progress(self._store, TRACKER)
            publish_findings_after_crash(self._store, since)
            publish_summaries_after_crash(self._store, since)
            self._needs_recovery = False
        if self._known is None:
            for trace_id, last_seen, whole in open_traces(self._store, self._slots):
                self._deadlines.set(trace_id, self._idle_timer.deadline(last_seen, whole))
        if self._known is None or self._known.full:
            self._known = KnownTraces(self._store, self._slots)
        return self._known

    def _poll(self, known: KnownTraces) -> None:
        self._poll_unfinished, feed = True, self._feed
        spool_age = self.spool_age()
        if batches := feed.poll(MAX_ROWS_PER_TICK):
            self._add_batches(batches, known)
        self._idle_timer.read_until = min(feed.reached - spool_age, feed.waiting_since or feed.reached)
        self._poll_unfinished = False

    def _add_batches(self, batches: Batches, known: KnownTraces) -> None:
        """Add the batches' rows to their traces, and queue those traces for revision."""
        arrivals = {batch.batch_id: batch.published_at for batch in reversed(batches)}
        changed_at = batches[0].published_at
        steps = steps_in_batches(self._store, list(arrivals), self._slots)
        scores = scores_in_batches(self._store, list(arrivals), self._slots)
        notes = notes_in_batches(self._store, list(arrivals), self._slots)
        # A trace's first arrival time is part of its key, so it must not depend on how batches are polled.
        order = {batch_id: n for n, batch_id in enumerate(sorted(arrivals, key=lambda i: (arrivals[i], i)))}
        steps.sort(key=lambda step: (order[step.batch_id], step.ended_at))

        with_new_clock_offset = self._clocks.observe(steps)
        for trace in self._enqueue(with_new_clock_offset, known, changed_at).values():
            self._revise_whole_at_once(trace)

        trace_ids = [row.trace_id for rows in (steps, scores, notes) for row in rows]
        traces = self._enqueue(trace_ids, known, changed_at)
        refresh_learned(self._store, self._learned)
        context = ScreenContext(self._settings, self._learned)
        for step in steps:
            trace = traces[step.trace_id]
            is_new = trace.add_step(step, arrivals[step.batch_id])
            if is_new and trace.screens.check(step, context, has_findings=bool(trace.findings)):
                self._queue.prioritize(trace)
                trace.fired_screen = True
                if trace.screens.want_whole_run:
                    trace.require_whole()
        self._add_scores(scores, traces)
        self._add_notes(notes, traces)
        for trace in traces.values():
            self._cache.put(trace)
            if trace.last_seen:
                self._deadlines.set(trace.id, self._idle_timer.deadline(trace.last_seen, trace.may_have_root))
            else:  # the trace has no spans yet, so there is nothing to wait for
                self._revise_whole_at_once(trace)

    def _add_scores(self, scores: list[Score], traces: dict[str, TrackedTrace]) -> None:
        for score in scores:
            traces[score.trace_id].add_score(score)
        for trace_id in {score.trace_id for score in scores}:
            # Scores on several spans may be rounds of review, in which the loop detector looks for progress.
            if len({score.span_id for score in traces[trace_id].scores.values()}) > 1:
                self._revise_whole_at_once(traces[trace_id])

    def _add_notes(self, notes: list[Note], traces: dict[str, TrackedTrace]) -> None:
        apply_rebuild_notes(self._store, traces, notes)
        for note in notes:
            traces[note.trace_id].add_note(note)
            if note.kind not in (COPY, VARIANT):
                self._revise_whole_at_once(traces[note.trace_id])

    def _revise_whole_at_once(self, trace: TrackedTrace) -> None:
        trace.require_whole()
        self._queue.prioritize(trace)

    def _enqueue(
        self, trace_ids: Iterable[str], known: KnownTraces, changed_at: int
    ) -> dict[str, TrackedTrace]:
        """Put these traces in the cache and the queue, and return them. Restore any that were evicted."""
        cached = {trace_id: self._cache.get(trace_id) for trace_id in dict.fromkeys(trace_ids)}
        absent = [trace_id for trace_id, trace in cached.items() if trace is None]
        restored = restore(self._store, known.among(absent), self._feed.reached)
        traces = {i: trace or restored.get(i) or TrackedTrace(i) for i, trace in cached.items()}
        for trace in traces.values():
            self._queue.add(trace, changed_at)
        for trace_id in absent:
            self._cache.put(traces[trace_id])
        context = ScreenContext(self._settings, self._learned)
        for trace in restored.values():
            if trace.last_seen:
                self._revise_whole_at_once(trace)
                for step in sorted(trace.steps(), key=lambda step: step.ended_at):
                    trace.screens.check(step, context)  # only to rebuild the screens' state
        return traces

    def _revise(self, traces: list[TrackedTrace], known: KnownTraces, now: int) -> None:
        if not traces:
            return
        refresh_learned(self._store, self._learned)
        reload_steps(self._store, [trace for trace in traces if trace.released_steps])
        known.add([trace.id for trace in traces if not trace.indexed])
        revisable = [trace for trace in traces if (trace.spans or trace.summary) and not trace.erased]
        is_idle, is_busy = self._idle_timer.has_expired, self._queue.is_busy
        revisions = [self._reviser.revise(trace, now, is_idle, is_busy=is_busy) for trace in revisable]
        if revisions:
            self._write(revisable, revisions)
        by_id = {revision.run.trace_id: revision for revision in revisions}
        for trace in traces:
            revision = by_id.get(trace.id)
            self._queue.done(trace, revision.assembled_steps if revision else trace.size, now)
            if not (revision and revision.from_tail):
                trace.size_when_whole, trace.fired_screen = trace.size, False
            self._keep_or_evict(trace, revision.run if revision else None)

    def _write(self, traces: list[TrackedTrace], revisions: list[Revision]) -> None:
        batch_id = new_batch_id(self._store.clock.now())
        runs = [revision.run for revision in revisions]
        findings = [finding for revision in revisions for finding in revision.changed_findings]
        for run in runs:
            run.batch_id = batch_id
        for finding in findings:
            finding.batch_id = batch_id
        index_traces(self._store, {trace.id: trace.first_seen for trace in traces if not trace.indexed})
        insert_findings(self._store, findings)
        insert_stop_events(self._store, [each.stop_event for each in revisions if each.stop_event])
        insert_summaries(self._store, runs)
        publish(self._store, batch_id, {Stream.RUNS: len(runs), Stream.FINDINGS: len(findings)})
        # Mark the rows as written only after they are published, so that a failed tick writes them again.
        for trace, revision in zip(traces, revisions, strict=True):
            trace.findings, trace.indexed = revision.findings, True

    def _keep_or_evict(self, trace: TrackedTrace, run: Run | None) -> None:
        """After a revision, keep an open trace in memory and evict a closed one."""
        if run and run.state is State.OPEN:
            trace.summary, trace.revised_spans = run, len(trace.spans)
            self._deadlines.set(trace.id, self._idle_timer.deadline(run.last_seen, is_whole(run)))
            self._cache.put(trace)
            return
        self._deadlines.discard(trace.id)
        # Log events that arrived before any span cannot be restored, because no summary names their batch.
        if run is None and trace.logs and not trace.erased:
            self._cache.put(trace)
            self._feed.hold(trace.first_seen)
        else:
            self._cache.evict(trace.id)
