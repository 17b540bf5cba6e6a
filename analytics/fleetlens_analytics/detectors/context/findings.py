"""Writes the summary and the evidence of `context_risk` and `context_exhausted` findings."""

from typing import Any

from fleetlens_analytics.detectors.context.exhaustion import Cue, Exhaustion
from fleetlens_analytics.detectors.context.forecast import RiskWarning, ThreadState
from fleetlens_analytics.detectors.context.sessions import RECENT_PROMPTS
from fleetlens_analytics.detectors.context.truncation import chars_of
from fleetlens_analytics.detectors.context.usage import filled_by
from fleetlens_analytics.detectors.context.windows import model_of
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.step import Step

_DESCRIPTIONS = {
    Cue.ERROR: "ran out of context: the provider refused the prompt",
    Cue.LENGTH_STOP: "ran out of context: the reply was cut off at the end of the window",
    Cue.SILENT_TRUNCATION: "ran out of context: the messages grew and the token count did not, so the server"
    " is cutting the prompt without an error",
    Cue.INFERRED: "probably ran out of context: a prompt that looked too long was refused without a reason",
}

_PARTS = {"system": "the system prompt", "user": "the user's messages", "assistant": "the model's replies"}


def risk_finding(trace_id: str, state: ThreadState, warning: RiskWarning) -> Finding:
    forecast, model, tokens = warning.forecast, model_of(warning.call), warning.call.input_tokens or 0
    filled = filled_by(state.thread, warning.call, forecast.unsent_tokens, warning.step.ended_at)
    left = forecast.calls_left
    if left:
        outlook = (
            f"the next will use about {forecast.next_tokens / forecast.limit:.0%},"
            f" and at {forecast.growth:,.0f} tokens a call about {left} more will fit"
        )
    else:
        outlook = f"the next, at about {forecast.next_tokens:,} tokens, will not fit"
    if forecast.chance is not None:
        outlook += f". The chance of overflow is about {forecast.chance:.0%}"
    informational = warning is state.informational_warning
    compacts = " This agent usually compacts its history in time." if informational else ""
    return Finding(
        id=finding_id(Kind.CONTEXT_RISK, trace_id, model),
        kind=Kind.CONTEXT_RISK,
        summary=f"A call to {model} used {tokens / forecast.limit:.0%} of its {forecast.limit:,}-token input"
        f" limit; {outlook}.{_largest_part(filled)}{compacts}",
        detected_at=warning.step.ended_at,
        evidence={
            **_thread_evidence(state, warning.call),
            "limit": forecast.limit,
            "window": warning.window.tokens,
            "window_source": warning.window.source.value,
            "share": round(tokens / forecast.limit, 3),
            "unsent_tokens": forecast.unsent_tokens,
            "next_tokens": forecast.next_tokens,
            "growth_per_call": round(forecast.growth),
            "calls_left": left,
            "overflow_chance": forecast.chance,
            "filled_by": filled,
        },
        confidence=Confidence.LOW if warning.window.doubtful else Confidence.HIGH,
        informational=informational,
        subject=model,
        span_id=warning.step.span_id,
    )


def exhausted_finding(trace_id: str, state: ThreadState, exhaustion: Exhaustion) -> Finding:
    call = exhaustion.call
    served = next((c for c in reversed(state.thread.measured) if c.started_at <= call.started_at), None)
    model = model_of(call) or (model_of(served) if served else "")
    window = state.windows[model_of(call)]
    expected = None if served is call else state.forecasts.get(call.span_id)
    unsent = expected.unsent_tokens if expected else 0
    filled = filled_by(state.thread, served, unsent, call.ended_at) if served else []
    before = f" The last accepted prompt had {served.input_tokens:,} tokens." if served else ""
    if exhaustion.cue is Cue.SILENT_TRUNCATION:
        before = f" {chars_of(call):,} characters were counted as {call.input_tokens:,} tokens."
    after = " The run continued with a shorter prompt or another model." if exhaustion.recovered else ""
    return Finding(
        id=finding_id(Kind.CONTEXT_EXHAUSTED, trace_id, model),
        kind=Kind.CONTEXT_EXHAUSTED,
        summary=f"{model or 'The model'} {_DESCRIPTIONS[exhaustion.cue]}."
        f"{before}{_largest_part(filled)}{after}",
        detected_at=exhaustion.detected_at,
        evidence={
            **_thread_evidence(state, served or call),
            "sign": exhaustion.cue.value,
            "window": window.tokens if window else None,
            "stated_limit": exhaustion.stated_limit,
            "recovered": exhaustion.recovered,
            "filled_by": filled,
        },
        confidence=Confidence.LOW if exhaustion.cue is Cue.INFERRED else Confidence.HIGH,
        informational=exhaustion.recovered,
        subject=model,
        span_id=call.span_id,
    )


def _thread_evidence(state: ThreadState, call: Step) -> dict[str, Any]:
    thread = state.thread
    prompts = [each.input_tokens for each in thread.measured if each.started_at <= call.started_at]
    return {
        "agent": thread.agent,
        "model": model_of(call),
        "calls": len(prompts),
        "tokens": prompts[-1] if prompts else None,
        "recent_prompts": prompts[-RECENT_PROMPTS:],
        "compactions": sum(each.started_at <= call.started_at for each in thread.compactions),
    }


def _largest_part(filled: list[dict[str, Any]]) -> str:
    if not filled or filled[0]["source"] == "unknown":
        return ""
    kind, _, tool = filled[0]["source"].partition(":")
    part = f"the results of {tool}" if tool else _PARTS.get(kind, kind.replace("_", " "))
    return f" Largest part: {part}, {filled[0]['share']:.0%}."
