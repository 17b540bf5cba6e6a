"""The `context_risk` and `context_exhausted` detectors, which compare each thread with its model's window.

A thread is the model calls that share one growing conversation. Read `windows` (the size of a window),
`chance` (how likely a thread is to fill it), `forecast` (when to warn), `exhaustion` and `truncation`
(whether it did), then `findings` and `status` (what is reported) and `screen`. `sessions` and
`session_linker` follow a thread across traces. `usage` and `quality` provide figures for the API and pages.
"""

import msgspec

from fleetlens_analytics.baselines.overflow_history import OVERFLOW_HISTORY, OverflowHistory
from fleetlens_analytics.detectors.context.exhaustion import (
    Exhaustion,
    context_errors,
    exhaustion_of,
    is_unexplained_refusal,
    with_fallback,
)
from fleetlens_analytics.detectors.context.findings import exhausted_finding, risk_finding
from fleetlens_analytics.detectors.context.forecast import ThreadState, follow_thread
from fleetlens_analytics.detectors.context.screen import ContextScreen
from fleetlens_analytics.detectors.context.sessions import carried_prompts
from fleetlens_analytics.detectors.context.status import ContextStatus, context_status, extended_status
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.tail import Extension
from fleetlens_analytics.runs.threads import threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run
from fleetlens_core.settings import Settings


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    if not view.calls:
        return Assessment()
    found = threads(view)
    carried = carried_prompts(found, view.notes)
    history = (learned.get(OVERFLOW_HISTORY, view.run.agent, OverflowHistory) or OverflowHistory()).before(
        view.run.started_at
    )
    states = [follow_thread(thread, carried.get(thread, []), history, settings, learned) for thread in found]
    errors = context_errors(view)
    exhaustions = [
        exhaustion_of(state, errors, is_last=state.thread.calls[-1] is view.calls[-1]) for state in states
    ]
    exhaustions = [with_fallback(each, view.calls) for each in exhaustions]
    status = context_status(states, exhaustions)
    measures: dict[str, float] = {}
    if any(state.last for state in states):
        measures["compactions"] = status.compactions
    if shares := [state.peak_share for state in states if state.peak_share is not None]:
        measures["context_share"] = round(max(shares), 4)
    return Assessment(
        findings=_findings(view.run.trace_id, states, exhaustions),
        measures=measures,
        details={"context": msgspec.to_builtins(status)},
        gaps=_gaps(states, exhaustions),
    )


def extend(extension: Extension, settings: Settings, learned: Learned) -> bool:
    """Keep the live status current. A change of status or a compaction needs the whole run."""
    if "context" not in extension.after.details:
        return True
    after = _status_of(extension.after)
    # A thread that the tail shows only in part may be nearer its limit than the tail's forecast says.
    has_room = all((thread.share or 0) < settings.context.warn_share / 2 for thread in after.threads)
    may_lag = extension.may_lag and has_room
    if "context" not in extension.before.details:
        return may_lag
    status, before = _status_of(extension.run), _status_of(extension.before)
    if (before.status, before.compactions) != (after.status, after.compactions):
        return False
    if extended := extended_status(status, before, after):
        extension.run.details["context"] = msgspec.to_builtins(extended)
    return extended is not None or may_lag


def _status_of(run: Run) -> ContextStatus:
    return msgspec.convert(run.details["context"], ContextStatus)


def _findings(
    trace_id: str, states: list[ThreadState], exhaustions: list[Exhaustion | None]
) -> list[Finding]:
    """Return one finding per kind and model, because threads merge and split as parent spans arrive."""
    found = []
    for state, exhaustion in zip(states, exhaustions, strict=True):
        if exhaustion:
            found.append(exhausted_finding(trace_id, state, exhaustion))
        warning = state.warning or state.informational_warning
        exhausted_at = exhaustion.detected_at if exhaustion and not exhaustion.recovered else None
        if warning and (exhausted_at is None or warning.step.ended_at < exhausted_at):
            found.append(risk_finding(trace_id, state, warning))
    first: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: (finding.informational, finding.detected_at)):
        first.setdefault(finding.id, finding)
    return list(first.values())


def _gaps(states: list[ThreadState], exhaustions: list[Exhaustion | None]) -> list[str]:
    gaps = []
    if any(state.last and state.windows[model_of(state.last)] is None for state in states):
        gaps.append(Gap.UNKNOWN_WINDOW.value)
    if not any(exhaustions) and any(is_unexplained_refusal(c) for each in states for c in each.thread.calls):
        gaps.append(Gap.NO_ERROR_MESSAGE.value)
    return gaps


RISK = Detector(
    kind=Kind.CONTEXT_RISK,
    title="Runs are about to exhaust their context",
    subject_format=" on {}",
    highest_severity=Severity.WARNING,
    raises_cost=True,
    rate=RateMetric("context_risk_rate", scanned=False),
    blinded_by=(
        Gap.NO_MODEL_CALLS,
        Gap.NO_TOKEN_COUNTS,
        Gap.ONLY_TOTALS,
        Gap.UNKNOWN_WINDOW,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
    ),
    screen=ContextScreen,
    assess=assess,
    extend=extend,
)

EXHAUSTED = Detector(
    kind=Kind.CONTEXT_EXHAUSTED,
    title="Runs are exhausting their context",
    subject_format=" on {}",
    rate=RateMetric("exhaustion_rate"),
    blinded_by=(Gap.NO_MODEL_CALLS, Gap.NO_ERROR_MESSAGE),
    explains_regressions=True,
    screen=ContextScreen,
    assess=assess,
    extend=extend,
)
