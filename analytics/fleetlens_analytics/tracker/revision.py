"""A trace's next summary and findings, from all that has arrived for it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from prometheus_client import Counter

from fleetlens_analytics.baselines.entry_points import remote_entries
from fleetlens_analytics.detectors.assessment import Detector
from fleetlens_analytics.runs.assemble import assemble
from fleetlens_analytics.runs.clock_offsets import as_measures, on_our_clock, recorded_offsets
from fleetlens_analytics.runs.scores import apply_scores
from fleetlens_analytics.runs.view import RunView
from fleetlens_analytics.tracker.clocks import Clocks
from fleetlens_analytics.tracker.trace import Trace
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.model.run import Run, State
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

_LOG = logging.getLogger(__name__)
_FAULTS = Counter("fleetlens_analysis_faults", "Times that a run's assembly or a detector raised an error.")
_logged_faults: set[str] = set()


@dataclass(slots=True)
class Revision:
    trace: Trace
    run: Run
    findings: dict[str, Finding]

    def changed_findings(self) -> list[Finding]:
        """The rows that bring the store's findings in line with this revision."""
        stored = self.trace.findings
        changed = [
            finding
            for finding in self.findings.values()
            if finding.id not in stored or replace(stored[finding.id], version=0, batch_id="") != finding
        ]
        gone = [
            replace(f, status=FindingStatus.WITHDRAWN) for f in stored.values() if f.id not in self.findings
        ]
        return [replace(finding, version=self.run.version) for finding in changed + gone]


def is_whole(run: Run) -> bool:
    return run.has_root and not run.orphans


def assemble_trace(
    trace: Trace, steps: Sequence[Step], offsets: Mapping[str, int], settings: Settings, learned: Learned
) -> RunView | None:
    """The run as the tracker and the pages both see it, or None if assembling it raised an error.

    `steps` are the trace's own, unpacked. `offsets` are those of its senders' clocks, by service.
    """
    try:
        steps, scores = on_our_clock(steps, list(trace.scores.values()), offsets)
        view = assemble(trace.id, steps, scores, trace.current_notes(), settings, learned)
    except Exception:
        report_fault("assembly", trace.id)
        return None
    view.run.measures |= as_measures(offsets)
    return view


class Reviser:
    def __init__(
        self,
        settings: Settings,
        learned: Learned,
        detectors: Sequence[Detector],
        clocks: Clocks,
    ) -> None:
        self._clocks = clocks
        self._settings = settings
        self._learned = learned
        self._detectors = detectors

    def revise(self, trace: Trace, now: int, is_quiet: Callable[[int, bool], bool]) -> Revision:
        """`is_quiet(last_seen, whole)` says whether a trace has been silent for long enough to close."""
        written = trace.written
        view = None if trace.frozen else self._assemble(trace, written)
        run = view.run if view else self._without_steps(trace)

        stays_closed = written and written.state is not State.OPEN and written.last_seen >= trace.last_seen
        closed = bool(stays_closed) or is_quiet(trace.last_seen, is_whole(run))
        run.state = (State.COMPLETE if is_whole(run) else State.INCOMPLETE) if closed else State.OPEN
        run.first_seen, run.last_seen = trace.first_seen, trace.last_seen
        run.first_closed = (written.first_closed if written else 0) or (now if closed else 0)
        if written and trace.frozen:
            run.version = written.version + 1
        else:
            run.first_batch, run.last_batch = trace.first_batch, trace.last_batch
            facts = trace.size + len(recorded_offsets(run))
            run.version = max(2 * facts + closed, written.version if written else 0)

        if view is None:
            findings = {i: replace(f, version=0, batch_id="") for i, f in trace.findings.items()}
        else:
            findings = self._detect(view) if run.is_run else {}
            run.details |= remote_entries(view)
        run.finding_ids = sorted(findings)
        run.finding_kinds = sorted({finding.kind.value for finding in findings.values()})
        return Revision(trace, run, findings)

    def _assemble(self, trace: Trace, written: Run | None) -> RunView | None:
        steps = trace.steps()
        offsets = self._clocks.offsets_of(steps, recorded_offsets(written))
        return assemble_trace(trace, steps, offsets, self._settings, self._learned)

    def _without_steps(self, trace: Trace) -> Run:
        if trace.frozen and (run := trace.written):
            apply_scores(run, list(trace.scores.values()), self._settings)
            return run
        # Assembly failed. With no root the trace closes as incomplete, and so is kept for a person to see.
        spans = [step for step in trace.steps() if step.kind is not StepKind.LOG]
        started_at, ended_at = min(step.started_at for step in spans), max(step.ended_at for step in spans)
        return Run(trace_id=trace.id, spans=len(trace.spans), started_at=started_at, ended_at=ended_at)

    def _detect(self, view: RunView) -> dict[str, Finding]:
        run = view.run
        findings: dict[str, Finding] = {}
        for detector in self._detectors:
            try:
                assessment = detector(view, self._settings, self._learned)
            except Exception:
                report_fault(detector.__module__, run.trace_id)
                continue
            run.measures |= assessment.measures
            run.details |= assessment.details
            if assessment.gaps:
                run.gaps = sorted({*run.gaps, *assessment.gaps})
            for finding in assessment.findings:
                finding.trace_id, finding.session_id = run.trace_id, run.session_id
                finding.dimensions = run.dimensions
                findings[finding.id] = finding
        return findings


def report_fault(part: str, trace_id: str) -> None:
    """One trace that trips a bug must not stop the others, nor flood the log."""
    _FAULTS.inc()
    if part not in _logged_faults:
        _logged_faults.add(part)
        _LOG.exception("%s failed on trace %s; further failures are only counted", part, trace_id)
