"""Makes a trace's next summary and findings, from everything that has arrived for the trace."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from prometheus_client import Counter

from fleetlens_analytics.runs.agent_events import has_unknown_end
from fleetlens_analytics.runs.assemble import assemble
from fleetlens_analytics.runs.clock_detection import ClockDetector
from fleetlens_analytics.runs.clock_offsets import as_measures, on_our_clock, recorded_offsets
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_analytics.runs.tail import (
    Extension,
    Tail,
    extend_counts,
    has_same_findings,
    has_same_identity,
    steps_in_tail,
    tail_of,
)
from fleetlens_analytics.runs.trace import Trace
from fleetlens_analytics.runs.tree import remote_parents
from fleetlens_analytics.runs.view import RunView, is_whole
from fleetlens_analytics.symptoms.assess import add_symptoms
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.owners import NOT_YET, is_inside
from fleetlens_core.model.run import REMOTE_PARENTS, Run, State
from fleetlens_core.model.score import Score
from fleetlens_core.model.span_owners import owners_of_run
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.model.stop import AUTOMATIC_STOP, SPANS_TO_STOP, StopEvent, StopEventKind
from fleetlens_core.settings import Settings

_LOG = logging.getLogger(__name__)
_FAULTS = Counter("fleetlens_analysis_faults", "Times that a run's assembly or a detector raised an error.")
_ASSEMBLED = Counter("fleetlens_assembled_steps", "Steps assembled into runs, each time that they were.")
_logged_faults: set[str] = set()

_MAX_LAG = 1.25  # a run that has grown by this factor no longer waits for what its tail cannot update


@dataclass(slots=True)
class Revision:
    run: Run
    findings: dict[str, Finding]
    """All the findings that now hold, by id."""
    changed_findings: list[Finding]
    """The rows to write: new findings, changed findings, and withdrawals."""
    stop_event: StopEvent | None = None
    from_tail: bool = False
    """True if only the run's tail was assembled."""
    assembled_steps: int = 0
    """The work that it took, including a tail that turned out not to be enough."""


@dataclass(frozen=True)
class Reviser:
    settings: Settings
    learned: Learned
    clocks: ClockDetector
    assess: Callable[[RunView, Settings, Learned], dict[str, Finding]]
    """Runs the detectors, and returns their findings by id."""
    extend: Callable[[Extension, Settings, Learned], bool]
    """Lets the detectors update their details from a tail. Returns False if one needs the whole run."""

    def revise(
        self, trace: Trace, now: int, is_idle: Callable[[int, bool], bool], *, is_busy: bool = False
    ) -> Revision:
        """`is_idle(last_seen, whole)` returns True if the trace has been idle for long enough to close."""
        if trace.size < _MAX_LAG * trace.size_when_whole:
            may_extend, may_lag = is_busy or not trace.findings, is_busy
        else:  # a tail cannot show everything, so only a quiet run on a busy tracker goes on without a check
            may_extend, may_lag = is_busy and not (trace.findings or trace.fired_screen), False
        has_tail = steps_in_tail(trace) < trace.size and not is_idle(trace.last_seen, False)
        tail = tail_of(trace) if may_extend and has_tail else None
        if tail and (run := self._extended(trace, tail, may_lag)):
            return Revision(run, trace.findings, [], from_tail=True, assembled_steps=tail.cost)
        revision = self._revise_whole(trace, now, is_idle)
        revision.assembled_steps = trace.size + (tail.cost if tail else 0)
        return revision

    def _extended(self, trace: Trace, tail: Tail, may_lag: bool) -> Run | None:
        """Return the summary with the new spans added from the tail, or None if the tail is not enough."""
        run, previous = trace.summary, tail.summary
        assert run
        before = self._assemble(trace, tail.covered, run)
        after = self._assemble(trace, tail.covered + tail.new, run)
        if before is None or after is None:
            return None
        found = [self._assess(view) for view in (before, after)]
        if not (has_same_findings(run, *found) and extend_counts(run, before.run, after.run)):
            return None
        if not (may_lag or has_same_identity(run, after.run)):
            return None
        since_whole = trace.size - trace.size_when_whole
        extension = Extension(run, previous, before.run, after.run, since_whole, may_lag)
        if not self.extend(extension, self.settings, self.learned):
            return None
        run.last_seen, run.first_batch, run.last_batch = trace.last_seen, trace.first_batch, trace.last_batch
        run.version = _version(trace, run, run, closed=False)
        return run

    def _revise_whole(self, trace: Trace, now: int, is_idle: Callable[[int, bool], bool]) -> Revision:
        previous = trace.summary
        view = None if trace.steps_expired else self._assemble(trace, trace.steps(), previous)
        run = view.run if view else self._without_view(trace)

        # Only a new span reopens a closed trace. A resent span, a score or a note does not.
        stays_closed = previous and previous.state is not State.OPEN and previous.last_seen >= trace.last_seen
        end_is_unknown = view is not None and has_unknown_end(view.steps)
        closed = bool(stays_closed) or is_idle(trace.last_seen, is_whole(run) and not end_is_unknown)
        if end_is_unknown and not closed:  # it is then treated like any run whose root is still to come
            run.has_root = False
        run.state = (State.COMPLETE if is_whole(run) else State.INCOMPLETE) if closed else State.OPEN
        if not closed and not is_whole(run):
            _mark_owners_to_come(run, self.settings)
        run.first_seen, run.last_seen = trace.first_seen, trace.last_seen
        run.first_closed = (previous.first_closed if previous else 0) or (now if closed else 0)
        if previous and trace.steps_expired:
            run.version = previous.version + 1
        else:
            run.first_batch, run.last_batch = trace.first_batch, trace.last_batch
            run.version = _version(trace, run, previous, closed=closed)

        try:
            add_symptoms(run, view, trace.current_notes(), self.settings.symptoms, self.learned)
        except Exception:
            report_fault("symptoms", trace.id)
        if view is None:
            findings = {i: _unversioned(finding) for i, finding in trace.findings.items()}
        else:
            findings = self._assess(view)
            if arrived := remote_parents(view.steps):
                run.details[REMOTE_PARENTS] = arrived
        run.finding_ids = sorted(findings)
        run.finding_kinds = sorted({finding.kind.value for finding in findings.values()})
        changes = _changes(trace.findings, findings, run.version)
        return Revision(run, findings, changes, _stop_event(previous, run, now))

    def _assess(self, view: RunView) -> dict[str, Finding]:
        return self.assess(view, self.settings, self.learned) if view.run.is_run else {}

    def _assemble(self, trace: Trace, steps: Sequence[Step], previous: Run | None) -> RunView | None:
        _ASSEMBLED.inc(len(steps))
        offsets = self.clocks.offsets_of(steps, recorded_offsets(previous))
        return assemble_trace(trace, steps, offsets, self.settings, self.learned)

    def _without_view(self, trace: Trace) -> Run:
        """Return a summary for a trace whose steps have expired, or could not be assembled."""
        if trace.steps_expired and (run := trace.summary):
            apply_scores(run, _allowed_scores(run, trace.scores.values()), self.settings)
            return run
        # This summary has no root, so the trace closes as incomplete and is kept for a person to inspect.
        spans = [step for step in trace.steps() if step.kind is not StepKind.LOG]
        started_at, ended_at = min(step.started_at for step in spans), max(step.ended_at for step in spans)
        return Run(trace_id=trace.id, spans=len(trace.spans), started_at=started_at, ended_at=ended_at)


def assemble_trace(
    trace: Trace, steps: Sequence[Step], offsets: Mapping[str, int], settings: Settings, learned: Learned
) -> RunView | None:
    """Return the assembled run, or None if assembling it raised an error. The pages use this too.

    `steps` are all of the trace's, or its tail. `offsets` are the senders' clock offsets, by service.
    """
    try:
        steps, scores = on_our_clock(steps, list(trace.scores.values()), offsets)
        view = assemble(trace.id, steps, scores, trace.current_notes(), settings, learned)
    except Exception:
        report_fault("assembly", trace.id)
        return None
    view.run.measures |= as_measures(offsets)
    view.run.owners = owners_of_run(steps, view.run.agent, settings.access.shared_services)
    if len(allowed := _allowed_scores(view.run, view.scores)) < len(view.scores):
        view.scores = allowed
        apply_scores(view.run, allowed, settings)
    return view


def _version(trace: Trace, run: Run, previous: Run | None, *, closed: bool) -> int:
    """The revision that has seen more inputs wins. With the same inputs, the closed revision wins."""
    inputs = trace.size + len(recorded_offsets(run))
    return max(2 * inputs + closed, previous.version if previous else 0)


def _allowed_scores(run: Run, scores: Iterable[Score]) -> list[Score]:
    """A limited sender's score counts only while the run is inside their limits."""
    return [score for score in scores if is_inside(run.owners, score.within)]


def _mark_owners_to_come(run: Run, settings: Settings) -> None:
    """Only dimensions that limit someone are marked, because removing the mark rewrites each finding."""
    groups = settings.sign_on.groups if settings.sign_on else []
    limited = {name for each in settings.access.tokens for name in each.where}
    limited.update(name for each in groups for name in each.where)
    unnamed = limited - run.owners.keys()
    if "agent" in limited and run.owners.get("agent") == [run.service]:
        unnamed.add("agent")
    if unnamed:
        run.owners[NOT_YET] = sorted(unnamed)


def report_fault(part: str, trace_id: str) -> None:
    """Count the exception that is being handled. Log only the first from each part, to keep the log short."""
    _FAULTS.inc()
    if part not in _logged_faults:
        _logged_faults.add(part)
        _LOG.exception("%s failed on trace %s; further failures are only counted", part, trace_id)


def _stop_event(previous: Run | None, run: Run, now: int) -> StopEvent | None:
    """Return an event if the run's automatic stop has changed. Its owners decide who may hear of it."""
    if _automatic_stop(run) == (previous and _automatic_stop(previous)):
        return None
    kind = StopEventKind(run.details.get(AUTOMATIC_STOP, StopEventKind.WITHDRAWN))
    span_ids = run.details.get(SPANS_TO_STOP, [])
    return StopEvent(trace_id=run.trace_id, kind=kind, created_at=now, span_ids=span_ids, owners=run.owners)


def _automatic_stop(run: Run) -> tuple[object, ...] | None:
    reason = run.details.get(AUTOMATIC_STOP)
    return (reason, run.details.get(SPANS_TO_STOP), run.owners) if reason else None


def _unversioned(finding: Finding) -> Finding:
    return replace(finding, version=0, batch_id="")


def _changes(stored: Mapping[str, Finding], current: Mapping[str, Finding], version: int) -> list[Finding]:
    changed = [new for i, new in current.items() if i not in stored or _unversioned(stored[i]) != new]
    withdrawn = [
        replace(old, status=FindingStatus.WITHDRAWN) for i, old in stored.items() if i not in current
    ]
    return [replace(finding, version=version) for finding in changed + withdrawn]
