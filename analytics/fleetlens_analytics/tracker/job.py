"""The tracker's tick: absorb new batches, revise the traces whose turn it is, and write them."""

from collections.abc import Iterable, Sequence

from prometheus_client import Gauge

from fleetlens_analytics.detectors.assessment import Detector
from fleetlens_analytics.detectors.signs import Bounds
from fleetlens_analytics.runs.assemble import COPY
from fleetlens_analytics.tracker.backlog import Backlog
from fleetlens_analytics.tracker.cache import Cache
from fleetlens_analytics.tracker.clocks import Clocks
from fleetlens_analytics.tracker.deadlines import Deadlines
from fleetlens_analytics.tracker.known import KnownTraces
from fleetlens_analytics.tracker.restore import rebuild, reload_steps, restore
from fleetlens_analytics.tracker.revision import Reviser, Revision, is_whole
from fleetlens_analytics.tracker.silence import Silence
from fleetlens_analytics.tracker.trace import Trace
from fleetlens_core.model import Row
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import (
    TRACKER,
    Feed,
    Manifest,
    Stream,
    new_batch_id,
    progress,
    publish,
    publish_stranded,
)

_OPEN = Gauge("fleetlens_open_traces", "Traces that this replica is waiting on.")
_UNWRITTEN = Gauge("fleetlens_unwritten_traces", "Traces whose summary does not yet show their latest spans.")
_CACHED = Gauge("fleetlens_tracker_cache_bytes", "Memory that counts towards analytics.cache_bytes.")
_MOST_ROWS = 25_000
_MOST_CLOSINGS = 10_000


class _IndexRow(Row, kw_only=True):
    trace_id: str
    first_seen: int


class Tracker:
    name = TRACKER
    interval = 1.0

    def __init__(self, settings: Settings, store: Store, detectors: Sequence[Detector]) -> None:
        replica, replicas = settings.analytics.replica, settings.analytics.replicas
        self._settings = settings
        self._store = store
        self._share = f"CRC32(trace_id) % {replicas} = {replica}" if replicas > 1 else "1"
        self._feed = Feed(store, Stream.SPANS, TRACKER, replica, replicas)
        self._learned = Learned()
        self._clocks = Clocks(settings.analytics, store, self._learned)
        self._reviser = Reviser(settings, self._learned, detectors, self._clocks)
        self.silence = Silence(settings.sampling, store.clock)
        self._known: KnownTraces | None = None
        self._deadlines = Deadlines()
        self._cache = Cache(settings.analytics.cache_bytes)
        self._backlog = Backlog(settings.analytics.routine_steps_per_second)
        self._interrupted = True
        self._unabsorbed = False

    def tick(self) -> bool:
        try:
            return self._advance()
        except BaseException:  # a panic in a Rust library is not an Exception
            self.silence.interrupt()
            self._interrupted = True
            raise

    def _advance(self) -> bool:
        if self._interrupted:
            self._publish_stranded()
        if self._known is None:
            self._resume()
        if self._known is None or self._known.full:
            self._known = KnownTraces(self._store, self._share)
        # The commit below is for the last poll, so one that failed half way must be repeated first.
        hurry = self._cache.overfull and not self._unabsorbed
        if not hurry:
            self._listen(self._known)
        now = self._feed.reached
        due = self._deadlines.due(self.silence.heard_until, _MOST_CLOSINGS)
        for trace in self._gather(due, self._known, now).values():
            self._backlog.press(trace)
        traces = self._backlog.take(now, hurry=hurry)
        self._revise(traces, self._known, now)
        self._cache.trim(self._backlog)
        self._feed.commit(durable_until=self._backlog.oldest_change)
        _OPEN.set(len(self._deadlines))
        _UNWRITTEN.set(len(self._backlog))
        _CACHED.set(self._cache.bytes)
        closing = len(due) == _MOST_CLOSINGS and bool(traces)
        return self._feed.behind or closing or self._backlog.more or hurry or self._cache.overfull

    def _publish_stranded(self) -> None:
        """A restored trace takes its stored findings for announced, and would not write them again."""
        since = progress(self._store, TRACKER)
        publish_stranded(self._store, Stream.FINDINGS, "findings", since)
        publish_stranded(self._store, Stream.RUNS, "summaries", since)
        self._interrupted = False

    def _resume(self) -> None:
        for trace_id, last_seen, whole in self._store.rows(
            "SELECT trace_id, last_seen, has_root AND orphans = 0 FROM summaries FINAL"
            f" WHERE state = 'open' AND {self._share}",
            limits={"max_execution_time": 600},
        ):
            self._deadlines.set(trace_id, self.silence.deadline(last_seen, whole))

    def _listen(self, known: KnownTraces) -> None:
        self._unabsorbed, feed = True, self._feed
        spooled_for = self.silence.spool_age()
        self._absorb(feed.poll(_MOST_ROWS), known)
        self.silence.heard_until = min(feed.reached - spooled_for, feed.waiting_since or feed.reached)
        self._unabsorbed = False

    def _absorb(self, manifests: list[Manifest], known: KnownTraces) -> None:
        """Add these batches' rows to their traces."""
        if not manifests:
            return
        arrivals = {manifest.batch_id: manifest.published_at for manifest in reversed(manifests)}
        steps, scores, notes = self._read(list(arrivals))
        # A trace's first arrival is in its key, so it must not depend on how manifests fall into polls.
        order = {batch_id: n for n, batch_id in enumerate(sorted(arrivals, key=lambda i: (arrivals[i], i)))}
        steps.sort(key=lambda step: (order[step.batch_id], step.ended_at))
        touched = [row.trace_id for rows in (steps, scores, notes) for row in rows]
        for trace in self._gather(self._clocks.observe(steps), known, manifests[0].published_at).values():
            self._backlog.press(trace)
        traces = self._gather(touched, known, manifests[0].published_at)
        self._learned.refresh(self._store)
        bounds = Bounds(self._settings, self._learned)
        for step in steps:
            trace = traces[step.trace_id]
            if trace.add_step(step, arrivals[step.batch_id]) and trace.signs.notice(step, bounds):
                self._backlog.press(trace)
        for score in scores:
            traces[score.trace_id].add_score(score)
        for trace_id in {score.trace_id for score in scores}:
            if len({score.span_id for score in traces[trace_id].scores.values()}) > 1:  # rounds of review
                self._backlog.press(traces[trace_id])
        rebuild(self._store, traces, notes)
        for note in notes:
            traces[note.trace_id].add_note(note)
            if note.kind != COPY:
                self._backlog.press(traces[note.trace_id])
        for trace in traces.values():
            self._cache.put(trace)
            if trace.last_seen:
                self._deadlines.set(trace.id, self.silence.deadline(trace.last_seen, trace.rooted))
            else:
                self._backlog.press(trace)

    def _read(self, batch_ids: list[str]) -> tuple[list[Step], list[Score], list[Note]]:
        where = f"WHERE batch_id IN {{ids:Array(String)}} AND trace_id != '' AND {self._share}"
        values = {"ids": batch_ids}
        steps = self._store.select(Step, f"FROM steps {where}", values)
        scores = self._store.select(Score, f"FROM scores {where}", values)
        return steps, scores, self._store.select(Note, f"FROM notes {where}", values)

    def _gather(self, trace_ids: Iterable[str], known: KnownTraces, changed_at: int) -> dict[str, Trace]:
        """The traces, each in the cache and the backlog."""
        cached = {trace_id: self._cache.get(trace_id) for trace_id in dict.fromkeys(trace_ids)}
        absent = [trace_id for trace_id, trace in cached.items() if trace is None]
        restored = restore(self._store, known.among(absent), self._feed.reached)
        traces = {i: trace or restored.get(i) or Trace(i) for i, trace in cached.items()}
        for trace in traces.values():
            self._backlog.add(trace, changed_at)
        for trace_id in absent:
            self._cache.put(traces[trace_id])
        bounds = Bounds(self._settings, self._learned)
        for trace in restored.values():
            if trace.last_seen:
                self._backlog.press(trace)
                for step in sorted(trace.steps(), key=lambda step: step.ended_at):
                    trace.signs.notice(step, bounds)
        return traces

    def _revise(self, traces: list[Trace], known: KnownTraces, now: int) -> None:
        if not traces:
            return
        self._learned.refresh(self._store)
        reload_steps(self._store, [trace for trace in traces if trace.released])
        known.add([trace.id for trace in traces if not trace.indexed])
        revisable = [trace for trace in traces if (trace.spans or trace.written) and not trace.erased]
        revisions = [self._reviser.revise(trace, now, self.silence.is_quiet) for trace in revisable]
        self._write(revisions)
        self._backlog.done(traces, now)
        runs = {revision.trace.id: revision.run for revision in revisions}
        for trace in traces:
            self._remember(trace, runs.get(trace.id))

    def _write(self, revisions: list[Revision]) -> None:
        """Nothing in memory says that a row is written until it is published."""
        if not revisions:
            return
        batch_id = new_batch_id(self._store.clock.now())
        runs = [revision.run for revision in revisions]
        findings = [finding for revision in revisions for finding in revision.changed_findings()]
        for run in runs:
            run.batch_id = batch_id
        for finding in findings:
            finding.batch_id = batch_id
        new = [revision.trace for revision in revisions if not revision.trace.indexed]
        self._store.insert("trace_index", [_IndexRow(trace_id=t.id, first_seen=t.first_seen) for t in new])
        self._store.insert("findings", findings)
        self._store.insert("summaries", runs)
        publish(self._store, batch_id, {Stream.RUNS: len(runs), Stream.FINDINGS: len(findings)})
        for revision in revisions:
            revision.trace.findings, revision.trace.indexed = revision.findings, True

    def _remember(self, trace: Trace, run: Run | None) -> None:
        if run and run.state is State.OPEN:
            trace.written = run
            self._deadlines.set(trace.id, self.silence.deadline(run.last_seen, is_whole(run)))
            self._cache.put(trace)
            return
        self._deadlines.discard(trace.id)
        # Log events that came before any span are in no summary's range of batches yet.
        if run is None and trace.logs and not trace.erased:
            self._cache.put(trace)
        else:
            self._cache.forget(trace.id)
