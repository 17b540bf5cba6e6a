"""The `loop` detector, for runs that keep going without making progress.

Read `moves` first, which prepares the steps for the rules. The rules are in `repeats`, `handoffs`,
`reflexion` and `unusual`, and `assess` below applies them all. `findings` turns their matches into findings.
"""

from collections import defaultdict

import msgspec

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.loops.findings import Loop, group_matches, loop_finding
from fleetlens_analytics.detectors.loops.handoffs import find_handoff_loops, is_handoff_tool
from fleetlens_analytics.detectors.loops.moves import in_order, moves_in, split_into_lanes
from fleetlens_analytics.detectors.loops.reflexion import attempt_series, find_reflexion_loops
from fleetlens_analytics.detectors.loops.repeats import find_repeats, find_same_error, find_unchanged_failure
from fleetlens_analytics.detectors.loops.screen import LoopScreen
from fleetlens_analytics.detectors.loops.unusual import (
    find_repeated_structure,
    find_runaway,
    may_show_structure,
)
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.loop import LoopStatus, Pattern
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings
from fleetlens_core.settings.analytics import LoopSettings


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    rules = settings.loops
    if max(len(view.calls), len(view.tools)) < rules.repeats - 1:
        return Assessment()
    norm = learned.get(NORMS, view.run.agent, Norm)
    steps = in_order(view.calls, [tool for tool in view.tools if tool.tool not in rules.ignore_tools])
    loops: list[Loop] = []
    # The most common run has three model calls and two tool calls, which is too short for any pattern.
    long_enough = len(view.tools) >= rules.repeats - 1 or len(view.calls) >= rules.repeats
    if long_enough and _may_show_pattern(view, steps, norm, rules):
        scores: dict[str, list[Score]] = defaultdict(list)
        for score in view.scores:
            if score.span_id:
                scores[score.span_id].append(score)
        loops += find_handoff_loops(steps, rules)
        for lane in split_into_lanes(view, steps):
            lane_moves = list(moves_in(view, lane))
            loops += find_repeats(lane_moves, lane, rules)
            loops += find_same_error(lane_moves, lane, rules)
            loops += find_unchanged_failure(lane_moves, lane, rules)
            loops += find_reflexion_loops(attempt_series(lane, scores, settings), lane, rules)
            loops += find_repeated_structure(view, lane_moves, lane, norm, rules)
    groups = group_matches(loops)
    runaway = find_runaway(view, steps, norm, rules) if norm else None
    if runaway and not groups:
        groups = [[runaway]]
    if not groups:
        return Assessment()
    findings = [loop_finding(view, group, ordinal) for ordinal, group in enumerate(groups)]
    # A runaway that also has a pattern is one loop, detected at the earlier of the two times.
    if runaway:
        findings[0].detected_at = min(findings[0].detected_at, runaway.detected_by.ended_at)
    ongoing = [any(loop.ongoing for loop in group) for group in groups]
    latest = max(range(len(groups)), key=lambda at: (ongoing[at], at))
    status = LoopStatus(
        looping=ongoing[latest],
        pattern=groups[latest][0].pattern,
        subject=findings[latest].subject,
        rounds=findings[latest].evidence["rounds"],
        confidence=findings[latest].confidence,
        finding_id=findings[latest].id,
    )
    return Assessment(findings=findings, details={"loop": msgspec.to_builtins(status)})


def _may_show_pattern(view: RunView, steps: list[Step], norm: Norm | None, rules: LoopSettings) -> bool:
    """Without content, only errors, handoffs or an unusual length can show a pattern."""
    return (
        any(step.content for step in steps)
        or sum(bool(step.error) for step in steps) >= rules.repeats
        or any(map(is_handoff_tool, {tool.tool or tool.name for tool in view.tools}))
        or may_show_structure(view, norm)
    )


DETECTOR = Detector(
    kind=Kind.LOOP,
    title="Runs are looping",
    subject_format=" on {}",
    titles_by_subject={Pattern.RUNAWAY: "Runs are going far beyond their usual size"},
    rate=RateMetric("loop_rate"),
    blinded_by=(
        Gap.NO_TOOL_CONTENT,
        Gap.NO_REPLY_CONTENT,
        Gap.DROPPED_ATTRIBUTES,
        Gap.ONE_TRACE_PER_CALL,
        Gap.ORPHANS,
    ),
    explains_regressions=True,
    screen=LoopScreen,
    assess=assess,
)
