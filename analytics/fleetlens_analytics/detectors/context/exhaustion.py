"""Whether a thread ran out of window."""

from dataclasses import dataclass
from enum import StrEnum

from fleetlens_analytics.detectors.context.course import Course
from fleetlens_analytics.detectors.context.windows import model_of, stated_limit
from fleetlens_analytics.runs.threads import is_measured
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.step import ErrorClass, Step, StepKind

# Providers count a few tokens of framing that usage leaves out, and catalogues round windows.
_FULL = 0.98
CUT_OFF = ("length", "context_window")
_REFUSED_STATUSES = (400, 413)
_REFUSED_TYPES = ("badrequest", "invalidrequest", "400")


class Sign(StrEnum):
    ERROR = "error"
    """The provider said so."""
    LENGTH_STOP = "length_stop"
    """The reply was cut off at the end of the window."""
    INFERRED = "inferred"
    """A call was refused without a reason, just when its prompt was forecast not to fit."""


@dataclass(frozen=True)
class Exhaustion:
    sign: Sign
    call: Step
    detected_at: int
    stated_limit: int | None = None
    recovered: bool = False
    """A later call of the thread went through."""


def context_errors(view: RunView) -> dict[str, Step]:
    """The spans that were sent with a context-length error, by id, in order of end."""
    found = [step for step in view.steps.values() if step.error is ErrorClass.CONTEXT_LENGTH]
    return {step.span_id: step for step in sorted(found, key=lambda step: step.ended_at)}


def is_unexplained_refusal(call: Step) -> bool:
    """A bad-request error whose span does not say what was wrong with the request."""
    if call.error is not ErrorClass.OTHER:
        return False
    kind = "".join(filter(str.isalnum, call.error_type.lower()))
    refused = call.http_status in _REFUSED_STATUSES or any(name in kind for name in _REFUSED_TYPES)
    # "Error code: 400" and "400 Bad Request" give no reason.
    return refused and len(call.error_message.split()) <= 3


def exhaustion_of(course: Course, errors: dict[str, Step], *, is_last: bool) -> Exhaustion | None:
    """The first. `errors` is `context_errors`; `is_last` says this thread has the run's last call."""
    calls = course.thread.calls
    for call in calls:
        suspect = call.error or call.finish_reason in CUT_OFF or errors
        if suspect and (found := _of_call(call, course, errors)):
            sign, at, message = found
            last = course.last
            recovered = last is not None and last.started_at > call.started_at and not _stopped(last, course)
            return Exhaustion(sign, call, at, stated_limit(message), recovered and is_measured(calls[-1]))
    # Some clients count tokens themselves and raise without making the call. A tool's error is not
    # taken for that, since it may be about an embedding model.
    for step in errors.values() if is_last else ():
        if (step.kind is StepKind.AGENT or not step.parent_span_id) and step.ended_at >= calls[-1].ended_at:
            return Exhaustion(Sign.ERROR, calls[-1], step.ended_at)
    return None


def _of_call(call: Step, course: Course, errors: dict[str, Step]) -> tuple[Sign, int, str] | None:
    if call.span_id in errors:
        return Sign.ERROR, call.ended_at, call.error_message
    if _stopped(call, course):
        return Sign.LENGTH_STOP, call.ended_at, ""
    if call.error is not ErrorClass.CONTEXT_LENGTH and not is_unexplained_refusal(call):
        return None
    expected = course.refusals.get(call.span_id)
    foreseen = expected is not None and expected.next_tokens >= expected.limit * _FULL
    # The reason may be on a span around the call, and is then known only once that has ended.
    for above in errors.values():
        if above.started_at <= call.started_at and above.ended_at >= call.ended_at:
            return Sign.ERROR, call.ended_at if foreseen else above.ended_at, above.error_message
    if call.error is ErrorClass.CONTEXT_LENGTH:
        return Sign.ERROR, call.ended_at, call.error_message
    return (Sign.INFERRED, call.ended_at, "") if foreseen else None


def _stopped(call: Step, course: Course) -> bool:
    if call.finish_reason != "length":
        return call.finish_reason == "context_window"
    window, reply = course.windows[model_of(call)], call.output_tokens or 0
    if window is None or not window.holds_output:
        return False
    room = window.tokens - (call.input_tokens or 0) - reply
    at_own_cap = call.max_output_tokens is not None and reply >= call.max_output_tokens
    return room <= (0 if at_own_cap else window.tokens * (1 - _FULL))
