"""Defines `Loop`, one match, and merges the matches that describe the same loop into one finding."""

from bisect import bisect_left
from dataclasses import dataclass, field

from fleetlens_analytics.detectors.loops.lanes import tokens_of
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.clock import SECOND
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind

_MAX_LOOPS = 10
_MAX_LISTED_ROUNDS = 30  # half are the first rounds, and half the latest
_MAX_LISTED_STEPS = 12  # per round


@dataclass(kw_only=True)
class Loop:
    pattern: Pattern
    subject: str
    """Never use an agent's name here, because an open run may not know it yet."""
    sentence: str
    """The text for `Finding.summary`, with `{rounds}` in place of the number of rounds."""
    rounds: list[list[Step]]
    """The steps of each round. The first round counts as useful work, and the rest as waste."""
    detected_by: Step
    """The first step after which there was enough evidence for a suspicion."""
    confirmed_by: Step | None = None
    """The first step after which there was enough for high confidence."""
    lane: list[Step]
    """All steps of the lane in which the loop happened, in order of start time."""
    ongoing: bool = True
    ends_rejected: bool = False
    """True if the last attempt was rejected. The run has then not ended well, whatever its outcome."""
    confirmed_if_last: bool = False
    """True if the run's ending here would confirm the loop, because it then ran out of attempts."""
    evidence: dict[str, object] = field(default_factory=dict)

    @property
    def is_suspicion(self) -> bool:
        """Neither a repeated shape nor a runaway can be confirmed, but both are worth an incident."""
        return self.confirmed_by is None and self.pattern not in (Pattern.STRUCTURE, Pattern.RUNAWAY)


def group_matches(loops: list[Loop]) -> list[list[Loop]]:
    """Group the matches that describe the same loop. They share a step or a subject.

    Suspicions come last, both within a group and among the groups. So withdrawing one moves no other.
    """
    groups: list[tuple[set[str], list[Loop]]] = []
    for loop in sorted(loops, key=_precedence):
        keys = {loop.subject} | {step.span_id for steps in loop.rounds for step in steps}
        for known, group in groups:
            # A runaway says only that the run is large, so it is one finding with any other match.
            if Pattern.RUNAWAY in (loop.pattern, group[0].pattern) or not known.isdisjoint(keys):
                known |= set() if loop.pattern is Pattern.RUNAWAY else keys
                group.append(loop)
                break
        else:
            if len(groups) < _MAX_LOOPS:
                groups.append((keys, [loop]))
    return [group for _, group in groups]


def _precedence(loop: Loop) -> tuple[int, int]:
    rank = 0 if loop.confirmed_by else 3 if loop.is_suspicion else 2 if loop.pattern is Pattern.RUNAWAY else 1
    return rank, (loop.confirmed_by or loop.detected_by).ended_at


def loop_finding(view: RunView, matches: list[Loop], ordinal: int) -> Finding:
    """Return one finding for a group of matches. `ordinal` is 0 for the run's first loop, and so on.

    The finding's id is made from `ordinal`, because late spans can change a loop's first step and pattern.
    """
    loop = matches[0]
    rounds = list(loop.rounds)
    wasted = {call.span_id: call for call in _wasted_calls(loop)}
    nanoseconds = _wasted_time(loop)
    for later in matches[1:]:
        if later.rounds[0][0].started_at >= rounds[-1][-1].ended_at or later.lane is not loop.lane:
            if later.pattern is not loop.pattern:
                continue
            rounds += later.rounds
            wasted |= {call.span_id: call for call in _wasted_calls(later)}
            nanoseconds += _wasted_time(later)
    counted = [
        call for call in wasted.values() if call.input_tokens is not None or call.output_tokens is not None
    ]
    costs = [view.costs[span_id] for span_id in wasted if span_id in view.costs]
    usd = round(sum(costs), 6) if costs else None
    listed = (
        rounds
        if len(rounds) <= _MAX_LISTED_ROUNDS
        else rounds[: _MAX_LISTED_ROUNDS // 2] + rounds[-_MAX_LISTED_ROUNDS // 2 :]
    )
    first = rounds[0][0]
    has_pattern = loop.pattern is not Pattern.RUNAWAY
    return Finding(
        id=finding_id(Kind.LOOP, view.run.trace_id, ordinal),
        kind=Kind.LOOP,
        summary=loop.sentence.replace("{rounds}", str(len(rounds))) + ".",
        detected_at=min(_known_at(view, each, each.detected_by) for each in matches),
        confidence=Confidence.HIGH if loop.confirmed_by else Confidence.LOW,
        informational=loop.is_suspicion,
        onset=first.started_at,
        subject=loop.subject,
        wasted_usd=usd,
        span_id=first.span_id if has_pattern else loop.detected_by.span_id,
        evidence={
            "pattern": loop.pattern.value,
            "steps": [_name(step) for step in rounds[0][:_MAX_LISTED_STEPS]] if has_pattern else [],
            "rounds": len(rounds) if has_pattern else None,
            "first_span_id": first.span_id,
            "round_span_ids": [[step.span_id for step in steps[:_MAX_LISTED_STEPS]] for steps in listed],
            "confirmed_at": _known_at(view, loop, loop.confirmed_by) if loop.confirmed_by else None,
            "wasted_tokens": sum(map(tokens_of, counted)) if counted else None,
            "wasted_usd": usd,
            "wasted_seconds": round(nanoseconds / SECOND, 3),
            **loop.evidence,
        },
    )


def _known_at(view: RunView, loop: Loop, step: Step) -> int:
    """Return when the step became visible. A tool without a span shows its result in the next call."""
    if step.kind is view.steps[step.span_id].kind or not (step.content and step.content.result):
        return step.ended_at
    later = (call for call in loop.lane if call.kind is StepKind.LLM and call.started_at >= step.ended_at)
    return next(later, step).ended_at


def _name(step: Step) -> str:
    return step.tool if step.kind is StepKind.TOOL and step.tool else step.agent or step.name


def _wasted_time(loop: Loop) -> int:
    first = loop.rounds[0][-1]
    return max(0, loop.rounds[-1][-1].ended_at - (first.ended_at if loop.rounds[1:] else first.started_at))


def _wasted_calls(loop: Loop) -> list[Step]:
    """Return the model calls from the end of the first round to the end of the last.

    A loop of one round is a reply that repeats itself, and all of that is waste.
    """
    if len(loop.rounds) == 1:
        return loop.rounds[0]
    start, end = (
        bisect_left(loop.lane, steps[-1].ended_at, key=lambda step: step.started_at)
        for steps in (loop.rounds[0], loop.rounds[-1])
    )
    return [step for step in loop.lane[start:end] if step.kind is StepKind.LLM]
