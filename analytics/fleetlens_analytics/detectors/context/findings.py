"""The words and the evidence of `context_risk` and `context_exhausted`."""

from typing import Any

from fleetlens_analytics.detectors.context.course import Alarm, Course
from fleetlens_analytics.detectors.context.exhaustion import Exhaustion, Sign
from fleetlens_analytics.detectors.context.filling import filled_by
from fleetlens_analytics.detectors.context.sessions import TAIL
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.step import Step

_HOW = {
    Sign.ERROR: "ran out of context: the provider refused the prompt",
    Sign.LENGTH_STOP: "ran out of context: the reply was cut off at the end of the window",
    Sign.INFERRED: "probably ran out of context: a prompt forecast not to fit was refused without a reason",
}


def risk(trace_id: str, course: Course, alarm: Alarm) -> Finding:
    forecast, model, tokens = alarm.forecast, model_of(alarm.call), alarm.call.input_tokens or 0
    filled = filled_by(course.thread, alarm.call, forecast.unsent_tokens, alarm.step.ended_at)
    left = forecast.calls_left
    if left:
        outlook = (
            f"the next will use about {forecast.next_tokens / forecast.limit:.0%},"
            f" and at {forecast.growth:,.0f} tokens a call about {left} more will fit"
        )
    else:
        outlook = f"the next, at about {forecast.next_tokens:,} tokens, will not fit"
    excused = alarm is course.excused
    return Finding(
        id=finding_id(Kind.CONTEXT_RISK, trace_id, model),
        kind=Kind.CONTEXT_RISK,
        summary=f"A call to {model} used {tokens / forecast.limit:.0%} of its {forecast.limit:,}-token input"
        f" limit; {outlook}.{_largest(filled)}{' This agent compacts in time.' if excused else ''}",
        detected_at=alarm.step.ended_at,
        evidence={
            **_thread_evidence(course, alarm.call),
            "limit": forecast.limit,
            "window": alarm.window.tokens,
            "window_source": alarm.window.source.value,
            "share": round(tokens / forecast.limit, 3),
            "unsent_tokens": forecast.unsent_tokens,
            "next_tokens": forecast.next_tokens,
            "growth_per_call": round(forecast.growth),
            "calls_left": left,
            "filled_by": filled,
        },
        confidence=Confidence.LOW if alarm.window.doubtful else Confidence.HIGH,
        informational=excused,
        subject=model,
        span_id=alarm.step.span_id,
    )


def exhausted(trace_id: str, course: Course, exhaustion: Exhaustion) -> Finding:
    call = exhaustion.call
    served = next((c for c in reversed(course.thread.measured) if c.started_at <= call.started_at), None)
    model = model_of(call) or (model_of(served) if served else "")
    window = course.windows[model_of(call)]
    expected = course.refusals.get(call.span_id)
    unsent = expected.unsent_tokens if expected else 0
    filled = filled_by(course.thread, served, unsent, call.ended_at) if served else []
    before = f" The last prompt served had {served.input_tokens:,} tokens." if served else ""
    after = " The run went on with a shorter prompt." if exhaustion.recovered else ""
    return Finding(
        id=finding_id(Kind.CONTEXT_EXHAUSTED, trace_id, model),
        kind=Kind.CONTEXT_EXHAUSTED,
        summary=f"{model or 'The model'} {_HOW[exhaustion.sign]}.{before}{_largest(filled)}{after}",
        detected_at=exhaustion.detected_at,
        evidence={
            **_thread_evidence(course, served or call),
            "sign": exhaustion.sign.value,
            "window": window.tokens if window else None,
            "stated_limit": exhaustion.stated_limit,
            "recovered": exhaustion.recovered,
            "filled_by": filled,
        },
        confidence=Confidence.LOW if exhaustion.sign is Sign.INFERRED else Confidence.HIGH,
        informational=exhaustion.recovered,
        subject=model,
        span_id=call.span_id,
    )


def _thread_evidence(course: Course, call: Step) -> dict[str, Any]:
    thread = course.thread
    prompts = [each.input_tokens for each in thread.measured if each.started_at <= call.started_at]
    return {
        "agent": thread.agent,
        "model": model_of(call),
        "calls": len(prompts),
        "tokens": prompts[-1] if prompts else None,
        "recent_prompts": prompts[-TAIL:],
        "compactions": sum(each.started_at <= call.started_at for each in thread.compactions),
    }


def _largest(filled: list[dict[str, Any]]) -> str:
    if not filled or filled[0]["source"] == "unknown":
        return ""
    return f" Largest part: {filled[0]['source']}, {filled[0]['share']:.0%}."
