"""Turns what the rules saw into findings, one for each loop."""

from bisect import bisect_left

from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.unusual import tokens_of
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import SECOND
from fleetlens_core.model.finding import Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind

_MOST_LOOPS = 10
_MOST_ROUNDS = 30  # listed in the evidence: the first and the latest
_MOST_STEPS = 12  # listed for each round


def distinct(loops: list[Loop]) -> list[list[Loop]]:
    """Group the sightings of each loop, the earliest first. They share a step or a subject."""
    groups: list[tuple[set[str], list[Loop]]] = []
    for loop in sorted(loops, key=lambda loop: loop.decisive.ended_at):
        keys = {loop.subject} | {step.span_id for steps in loop.rounds for step in steps}
        for known, group in groups:
            if not known.isdisjoint(keys):
                known |= keys
                group.append(loop)
                break
        else:
            if len(groups) < _MOST_LOOPS:
                groups.append((keys, [loop]))
    return [group for _, group in groups]


def finding(view: RunView, sightings: list[Loop], ordinal: int) -> Finding:
    """The id is the loop's place in the run: late spans can change its first step and its pattern."""
    loop = sightings[0]
    rounds = list(loop.rounds)
    wasted = {call.span_id: call for call in _wasted_calls(loop)}
    nanoseconds = _wasted_time(loop)
    for again in sightings[1:]:
        if again.rounds[0][0].started_at >= rounds[-1][-1].ended_at or again.lane is not loop.lane:
            if again.pattern is not loop.pattern:
                continue
            rounds += again.rounds
            wasted |= {call.span_id: call for call in _wasted_calls(again)}
            nanoseconds += _wasted_time(again)
    counted = [
        call for call in wasted.values() if call.input_tokens is not None or call.output_tokens is not None
    ]
    costs = [view.costs[span_id] for span_id in wasted if span_id in view.costs]
    usd = round(sum(costs), 6) if costs else None
    listed = (
        rounds if len(rounds) <= _MOST_ROUNDS else rounds[: _MOST_ROUNDS // 2] + rounds[-_MOST_ROUNDS // 2 :]
    )
    first = rounds[0][0]
    patterned = loop.pattern is not Pattern.RUNAWAY
    return Finding(
        id=finding_id(Kind.LOOP, view.run.trace_id, ordinal),
        kind=Kind.LOOP,
        summary=loop.claim.replace("{rounds}", str(len(rounds))) + ".",
        detected_at=_known_at(view, loop),
        confidence=loop.confidence,
        onset=first.started_at,
        subject=loop.subject,
        wasted_usd=usd,
        span_id=first.span_id if patterned else loop.decisive.span_id,
        evidence={
            "pattern": loop.pattern.value,
            "steps": [_name(step) for step in rounds[0][:_MOST_STEPS]] if patterned else [],
            "rounds": len(rounds) if patterned else None,
            "first_span_id": first.span_id,
            "round_span_ids": [[step.span_id for step in steps[:_MOST_STEPS]] for steps in listed],
            "wasted_tokens": sum(map(tokens_of, counted)) if counted else None,
            "wasted_usd": usd,
            "wasted_seconds": round(nanoseconds / SECOND, 3),
            **loop.evidence,
        },
    )


def _known_at(view: RunView, loop: Loop) -> int:
    """The result of a tool without a span of its own shows only in the next model call."""
    step = loop.decisive
    if step.kind is view.steps[step.span_id].kind or not (step.content and step.content.result):
        return step.ended_at
    later = (call for call in loop.lane if call.kind is StepKind.LLM and call.started_at >= step.ended_at)
    return next(later, step).ended_at


def _name(step: Step) -> str:
    return step.tool if step.kind is StepKind.TOOL and step.tool else step.agent or step.name


def _wasted_time(loop: Loop) -> int:
    return max(0, loop.rounds[-1][-1].ended_at - loop.rounds[0][-1].ended_at)


def _wasted_calls(loop: Loop) -> list[Step]:
    """The model calls from the end of the first round to the end of the last."""
    start, end = (
        bisect_left(loop.lane, steps[-1].ended_at, key=lambda step: step.started_at)
        for steps in (loop.rounds[0], loop.rounds[-1])
    )
    return [step for step in loop.lane[start:end] if step.kind is StepKind.LLM]
