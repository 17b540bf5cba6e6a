"""`context_risk` and `context_exhausted`: each thread against its model's window."""

import msgspec

from fleetlens_analytics.baselines.overflow_history import HABITS, Habit
from fleetlens_analytics.detectors.context import findings
from fleetlens_analytics.detectors.context.course import Course, follow
from fleetlens_analytics.detectors.context.exhaustion import (
    Exhaustion,
    context_errors,
    exhaustion_of,
    is_unexplained_refusal,
)
from fleetlens_analytics.detectors.context.screen import ContextScreen
from fleetlens_analytics.detectors.context.sessions import carried_prompts
from fleetlens_analytics.detectors.context.verdict import verdict
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.threads import threads
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.incident import Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    if not view.calls:
        return Assessment()
    found = threads(view)
    carried = carried_prompts(found, view.notes)
    habit = (learned.get(HABITS, view.run.agent, Habit) or Habit()).before(view.run.started_at)
    courses = [follow(thread, carried.get(thread, []), habit, settings, learned) for thread in found]
    errors = context_errors(view)
    exhaustions = [
        exhaustion_of(course, errors, is_last=course.thread.calls[-1] is view.calls[-1]) for course in courses
    ]
    live = verdict(courses, exhaustions)
    measures: dict[str, float] = {}
    if any(course.last for course in courses):
        measures["compactions"] = live.compactions
    if shares := [course.peak_share for course in courses if course.peak_share is not None]:
        measures["context_share"] = round(max(shares), 4)
    return Assessment(
        findings=_findings(view.run.trace_id, courses, exhaustions),
        measures=measures,
        details={"context": msgspec.to_builtins(live)},
        gaps=_gaps(courses, exhaustions),
    )


def _findings(trace_id: str, courses: list[Course], exhaustions: list[Exhaustion | None]) -> list[Finding]:
    """One of each kind for each model, as threads merge and split while their parents arrive."""
    found = []
    for course, exhaustion in zip(courses, exhaustions, strict=True):
        if exhaustion:
            found.append(findings.exhausted(trace_id, course, exhaustion))
        alarm = course.alarm or course.excused
        too_late = exhaustion.detected_at if exhaustion and not exhaustion.recovered else None
        if alarm and (too_late is None or alarm.step.ended_at < too_late):
            found.append(findings.risk(trace_id, course, alarm))
    first: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda finding: (finding.informational, finding.detected_at)):
        first.setdefault(finding.id, finding)
    return list(first.values())


def _gaps(courses: list[Course], exhaustions: list[Exhaustion | None]) -> list[str]:
    gaps = []
    if any(course.last and course.windows[model_of(course.last)] is None for course in courses):
        gaps.append(Gap.UNKNOWN_WINDOW.value)
    if not any(exhaustions) and any(is_unexplained_refusal(c) for each in courses for c in each.thread.calls):
        gaps.append(Gap.NO_ERROR_MESSAGE.value)
    return gaps


RISK = Detector(
    kind=Kind.CONTEXT_RISK,
    title="Runs are about to exhaust their context",
    highest_severity=Severity.WARNING,
    rate=RateMetric("context_risk_rate", scanned=False),
    needs=(
        Gap.NO_MODEL_CALLS,
        Gap.NO_TOKEN_COUNTS,
        Gap.UNKNOWN_WINDOW,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
    ),
    screen=ContextScreen,
    assess=assess,
)

EXHAUSTED = Detector(
    kind=Kind.CONTEXT_EXHAUSTED,
    title="Runs are exhausting their context",
    rate=RateMetric("exhaustion_rate"),
    needs=(Gap.NO_MODEL_CALLS, Gap.NO_ERROR_MESSAGE),
    screen=ContextScreen,
    assess=assess,
)
