"""The `loop` detector, for runs that keep going without making progress.

Read `evidence` first: it is the one rule. The other modules find the rounds that it weighs.

- Tool calls and replies: `lanes`, `moves`, `repeats`, `stalls`, and `old_words`.
- Drafts and their reviews: `attempts`, and `reflexion`.
- Agents that pass a task around: `handoffs`.
- The traces of one session: `sessions`, and `session_job`.

`unusual` has the checks that compare no results. `findings` merges the matches and grades them.
`reach` finds the spans that a stop is for.
"""

from collections import defaultdict
from functools import partial

import msgspec

from fleetlens_analytics.baselines.usual_repeats import usual_rounds
from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.loops.attempts import attempts_by_reviewer, is_judgement
from fleetlens_analytics.detectors.loops.findings import Loop, group_matches, loop_finding
from fleetlens_analytics.detectors.loops.handoffs import find_handoff_loops, is_handoff_tool
from fleetlens_analytics.detectors.loops.lanes import content, in_order, split_into_lanes
from fleetlens_analytics.detectors.loops.moves import REPLY, moves_in
from fleetlens_analytics.detectors.loops.old_words import find_old_words
from fleetlens_analytics.detectors.loops.reach import looping_spans
from fleetlens_analytics.detectors.loops.reflexion import find_reflexion_loops
from fleetlens_analytics.detectors.loops.repeats import Repeats
from fleetlens_analytics.detectors.loops.screen import LoopScreen
from fleetlens_analytics.detectors.loops.sessions import session_finding, session_round
from fleetlens_analytics.detectors.loops.unusual import (
    find_repeated_shape,
    find_repeated_text,
    find_runaway,
    may_be_too_large,
    may_show_shape,
    step_limit,
)
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.tail import Extension
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.conventions.registry import CODING_AGENTS
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence, Finding
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.loop import (
    HEALTHY_REPEATS,
    LOOPED,
    LOOPING_SPANS,
    SESSION_ROUND,
    LoopStatus,
    Pattern,
)
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.run import Outcome
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import LoopSettings

_BAD_ENDINGS = frozenset((Mark.REFUSES, Mark.GIVES_UP, Mark.HANDS_OVER))


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    rules, assessment = settings.loops, Assessment()
    # People give a coding agent tasks of any size, so a large run is no sign of a loop.
    is_coding = any(call.dialect in CODING_AGENTS for call in view.calls[:1])
    norm = None if is_coding else learned.get(NORMS, view.run.agent, Norm)
    steps = in_order(view.calls, [tool for tool in view.tools if tool.tool not in rules.ignore_tools])
    loops = list(find_repeated_text(steps))
    healthy: dict[str, int] = {}
    if _may_show_pattern(view, steps, norm, rules):
        loops += _find_stalled_series(view, steps, settings, learned, healthy)
        loops += find_repeated_shape(view, steps, norm, rules)
    if (loops or healthy) and _ended_well(view, steps):
        loops = [loop for loop in loops if not loop.is_suspicion or loop.ends_rejected]
        assessment.details |= {HEALTHY_REPEATS: healthy} if healthy else {}
    for loop in loops:
        if loop.is_suspicion and loop.ongoing and view.run.outcome is not Outcome.UNKNOWN:
            loop.confirmed_by = step_limit(view) or (steps[-1] if loop.confirmed_if_last else None)
    if norm and (runaway := find_runaway(view, steps, norm, rules)):
        loops.append(runaway)
    found = [
        (loop_finding(view, group, ordinal), any(loop.ongoing for loop in group))
        for ordinal, group in enumerate(group_matches(loops))
    ]
    spans = looping_spans(view, loops)
    if view.run.session_id and view.run.has_root:
        if own := session_round(steps):
            assessment.details[SESSION_ROUND] = msgspec.to_builtins(own)
        if finding := session_finding(view, steps):
            found.append((finding, True))
            spans |= {"": True} if finding.confidence is Confidence.HIGH else {}
    if spans:
        assessment.details[LOOPING_SPANS] = spans
    if found:
        _add_findings(assessment, found)
    return assessment


def extend(extension: Extension, settings: Settings, learned: Learned) -> bool:
    """A tail shows a short loop start or end. It is too short for long cycles, size and polling."""
    run, rules = extension.run, settings.loops
    before, after = (each.details.get("loop", {}) for each in (extension.before, extension.after))
    if before.get("looping") != after.get("looping"):
        return False
    if status := run.details.get("loop"):
        if bool(after.get("looping")) != status["looping"] and status["pattern"] != Pattern.RUNAWAY:
            return False
        rounds = status["rounds"] or 0
        is_waiting = status["looping"] and status["confidence"] == Confidence.LOW
        return not (is_waiting and rounds <= rules.poll_budget < rounds + extension.steps_since_whole)
    norm = learned.get(NORMS, run.agent, Norm)
    return extension.may_lag or norm is None or not may_be_too_large(run, norm, rules)


def _may_show_pattern(view: RunView, steps: list[Step], norm: Norm | None, rules: LoopSettings) -> bool:
    """The most common run has three model calls and two tool calls, which is too short for any pattern.

    Without content, only errors, handoffs or an unusual length can show one.
    """
    return (len(view.tools) >= rules.repeats - 1 or len(view.calls) >= rules.repeats) and (
        any(step.content for step in steps)
        or sum(bool(step.error) for step in steps) >= rules.repeats
        or any(map(is_handoff_tool, {tool.tool or tool.name for tool in view.tools}))
        or may_show_shape(view, norm)
    )


def _find_stalled_series(
    view: RunView, steps: list[Step], settings: Settings, learned: Learned, healthy: dict[str, int]
) -> list[Loop]:
    """Also fill `healthy` with the most rounds that each tool repeated without being stuck."""
    scores: dict[str, list[Score]] = defaultdict(list)
    for score in view.scores:
        if score.span_id:
            scores[score.span_id].append(score)
    loops = list(find_handoff_loops(steps, settings.loops))
    for lane in split_into_lanes(view, steps):
        judged: set[str] = set()
        for attempts in attempts_by_reviewer(lane, scores, settings):
            loops += find_reflexion_loops(attempts, lane, settings.loops)
            judged |= {step.span_id for each in attempts if is_judgement(each.review) for step in each.steps}
        moves, usual = list(moves_in(lane)), partial(usual_rounds, learned, view.run.service)
        repeats = Repeats(lane, settings.loops, usual)
        for move in moves:
            repeats.add(move)
        # Drafts and verdicts repeat much of themselves, and only `reflexion` knows when that is progress.
        loops += [
            each
            for each in repeats.loops()
            if each.subject != REPLY or each.detected_by.span_id not in judged
        ]
        loops += find_old_words(moves, lane, settings.loops, usual)
        for tool, rounds in repeats.healthy_rounds():
            healthy[tool] = max(rounds, healthy.get(tool, 0))
    return loops


def _ended_well(view: RunView, steps: list[Step]) -> bool:
    """Return True if the run has ended with an answer, and nothing says that it failed."""
    last = content(steps[-1])
    answered = steps[-1].kind is StepKind.LLM and not last.requests and not last.blank
    declined = last.output is not None and not _BAD_ENDINGS.isdisjoint(last.output.marks)
    return view.run.outcome is Outcome.OK and not view.run.failing_score and answered and not declined


def _add_findings(assessment: Assessment, found: list[tuple[Finding, bool]]) -> None:
    """Each finding comes with whether its loop is still going on. The status is that of the most pressing."""
    assessment.findings = [finding for finding, _ in found]
    counted = [each for each in assessment.findings if not each.informational]
    assessment.measures[LOOPED] = float(any(each.evidence["pattern"] != Pattern.RUNAWAY for each in counted))
    finding, ongoing = max(reversed(found), key=lambda each: (each[1], each[0].confirmed_at is not None))
    status = LoopStatus(
        looping=ongoing,
        pattern=Pattern(finding.evidence["pattern"]),
        subject=finding.subject,
        rounds=finding.evidence["rounds"],
        confidence=finding.confidence,
        finding_id=finding.id,
    )
    assessment.details["loop"] = msgspec.to_builtins(status)


DETECTOR = Detector(
    kind=Kind.LOOP,
    title="Runs are looping",
    subject_format=" on {}",
    titles_by_subject={
        Pattern.RUNAWAY: "Runs are going far beyond their usual size",
        Pattern.SESSION: "Sessions are repeating the same run",
        "handoffs": "Agents are handing work back and forth",
        "revisions": "Runs are revising their work without progress",
        "text": "Runs are repeating the same text",
    },
    rate=RateMetric("loop_rate"),
    blinded_by=(
        Gap.NO_TOOL_CONTENT,
        Gap.NO_TOOL_ARGUMENTS,
        Gap.NO_TOOL_RESULTS,
        Gap.NO_REPLY_CONTENT,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
        Gap.ORPHANS,
    ),
    explains_regressions=True,
    screen=LoopScreen,
    assess=assess,
    extend=extend,
)
