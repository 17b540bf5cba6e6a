"""Decides whether a thread has exhausted its context window."""

import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from enum import StrEnum

from fleetlens_analytics.detectors.context.forecast import ThreadState
from fleetlens_analytics.detectors.context.windows import (
    SMALLEST_WINDOW,
    model_of,
    stated_limit,
    states_excess,
)
from fleetlens_analytics.runs.threads import is_measured
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.conventions.overflow_errors import OTHER_LIMIT, OUTPUT_LIMIT
from fleetlens_core.model.step import ErrorClass, Step, StepKind

# A window this full counts as full. Usage leaves out a few framing tokens, and catalogues round windows.
_FULL_SHARE = 0.98
_NEARBY = 20  # calls, since parallel agents may come between a call and its fallback
CUT_OFF_REASONS = ("length", "context_window")
_REFUSED_STATUSES = (400, 413)
_REFUSED_TYPES = ("badrequest", "invalidrequest", "400")
_ABOUT_ANOTHER_LIMIT = re.compile(f"{OTHER_LIMIT}|{OUTPUT_LIMIT}", re.IGNORECASE)
_TOO_MANY_TOKENS = re.compile("many tokens|token.limit", re.IGNORECASE)


class Cue(StrEnum):
    """How the spans show that the context was exhausted."""

    ERROR = "error"
    """The provider returned a context-length error."""
    LENGTH_STOP = "length_stop"
    """The reply was cut off at the end of the window."""
    SILENT_TRUNCATION = "silent_truncation"
    """The server cut the prompt without an error."""
    INFERRED = "inferred"
    """A call was refused without a clear reason, and its prompt was forecast not to fit."""


@dataclass(frozen=True)
class Exhaustion:
    cue: Cue
    call: Step
    detected_at: int
    stated_limit: int | None = None
    recovered: bool = False
    """True if a later call in the thread succeeded, or another model took the call over."""


def context_errors(view: RunView) -> dict[str, Step]:
    """Return the spans that have a context-length error, by span id, in order of end time."""
    found = [step for step in view.steps.values() if step.error is ErrorClass.CONTEXT_LENGTH]
    return {step.span_id: step for step in sorted(found, key=lambda step: step.ended_at)}


def is_unexplained_refusal(call: Step) -> bool:
    """Return True if the call failed as a bad request, and its span does not say what was wrong."""
    if call.error is not ErrorClass.OTHER:
        return False
    kind = "".join(filter(str.isalnum, call.error_type.lower()))
    refused = call.http_status in _REFUSED_STATUSES or any(name in kind for name in _REFUSED_TYPES)
    # "Error code: 400" and "400 Bad Request" give no reason.
    return refused and len(call.error_message.split()) <= 3


def exhaustion_of(state: ThreadState, errors: dict[str, Step], *, is_last: bool) -> Exhaustion | None:
    """Return the first time that the thread exhausted its context, if it did.

    `errors` comes from `context_errors`. `is_last` is True if this thread has the run's last model call.
    """
    calls, cut = state.thread.calls, state.truncation
    for call in calls:
        if cut and call is cut.proof:
            return Exhaustion(Cue.SILENT_TRUNCATION, cut.first, call.ended_at, recovered=cut.ended)
        worth_checking = call.error or call.finish_reason in CUT_OFF_REASONS or errors
        if worth_checking and (found := _call_exhaustion(call, state, errors)):
            cue, at, message = found
            last = state.last
            recovered = (
                last is not None and last.started_at > call.started_at and not _hit_end_of_window(last, state)
            )
            return Exhaustion(cue, call, at, stated_limit(message), recovered and is_measured(calls[-1]))
    # Some clients count tokens themselves and raise an error without making the call. Errors on tool spans do
    # not count here, because they may be about an embedding model.
    for step in errors.values() if is_last else ():
        if (step.kind is StepKind.AGENT or not step.parent_span_id) and step.ended_at >= calls[-1].ended_at:
            return Exhaustion(Cue.ERROR, calls[-1], step.ended_at)
    return None


def with_fallback(exhaustion: Exhaustion | None, calls: list[Step]) -> Exhaustion | None:
    """Count a refused call as recovered if the next call beside it went to another model, which answered."""
    if exhaustion is None or exhaustion.recovered or not (refused := exhaustion.call).error:
        return exhaustion
    at = bisect_left(calls, refused.ended_at, key=lambda call: call.started_at)
    beside = (call for call in calls[at : at + _NEARBY] if call.parent_span_id == refused.parent_span_id)
    following = next((call for call in beside if call is not refused), None)
    if following is None or model_of(following) == model_of(refused) or not is_measured(following):
        return exhaustion
    # A small prompt is another job, such as writing the apology.
    return replace(exhaustion, recovered=(following.input_tokens or 0) >= SMALLEST_WINDOW)


def _call_exhaustion(call: Step, state: ThreadState, errors: dict[str, Step]) -> tuple[Cue, int, str] | None:
    """If the call exhausted its context, return the cue, the time it became known and the error message."""
    if call.span_id in errors:
        return Cue.ERROR, call.ended_at, call.error_message
    if _hit_end_of_window(call, state):
        return Cue.LENGTH_STOP, call.ended_at, ""
    # Where the words do not settle it, the numbers may: those in the message, or the size of the prompt.
    message, window = call.error_message, state.windows[model_of(call)]
    is_open = call.error is ErrorClass.OTHER and not _ABOUT_ANOTHER_LIMIT.search(message.replace("_", " "))
    if is_open and window and states_excess(message, window):
        return Cue.ERROR, call.ended_at, message
    is_vague = is_unexplained_refusal(call) or (is_open and _TOO_MANY_TOKENS.search(message))
    if call.error is not ErrorClass.CONTEXT_LENGTH and not is_vague:
        return None
    expected = state.forecasts.get(call.span_id)
    foreseen = expected is not None and expected.next_tokens >= expected.limit * _FULL_SHARE
    # The reason may be on an enclosing span. It is then known only when that span has ended.
    for enclosing in errors.values():
        if enclosing.started_at <= call.started_at and enclosing.ended_at >= call.ended_at:
            return Cue.ERROR, call.ended_at if foreseen else enclosing.ended_at, enclosing.error_message
    if call.error is ErrorClass.CONTEXT_LENGTH:
        return Cue.ERROR, call.ended_at, call.error_message
    return (Cue.INFERRED, call.ended_at, "") if foreseen else None


def _hit_end_of_window(call: Step, state: ThreadState) -> bool:
    if call.finish_reason != "length":
        return call.finish_reason == "context_window"
    window, reply = state.windows[model_of(call)], call.output_tokens or 0
    if window is None or not window.holds_output:
        return False
    room = window.tokens - (call.input_tokens or 0) - reply
    at_own_cap = call.max_output_tokens is not None and reply >= call.max_output_tokens
    return room <= (0 if at_own_cap else window.tokens * (1 - _FULL_SHARE))
