"""Applies every loop rule to a run."""

from collections import defaultdict

import msgspec

from fleetlens_analytics.detectors.detector import Assessment
from fleetlens_analytics.detectors.loops import errors, handoffs, reflexion, repeats, report, unusual
from fleetlens_analytics.detectors.loops.attempts import series
from fleetlens_analytics.detectors.loops.lanes import in_order, lanes
from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.moves import moves
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.loop import LoopVerdict
from fleetlens_core.model.norm import NORMS, Norm
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from fleetlens_core.settings.loops import LoopSettings


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    rules = settings.loops
    if max(len(view.calls), len(view.tools)) < rules.repeats - 1:
        return Assessment()
    norm = learned.get(NORMS, view.run.agent, Norm)
    steps = in_order(view.calls, [tool for tool in view.tools if tool.tool not in rules.ignore_tools])
    loops: list[Loop] = []
    # The commonest run, three calls with two tools between them, is too short for any pattern.
    long_enough = len(view.tools) >= rules.repeats - 1 or len(view.calls) >= rules.repeats
    if long_enough and _has_evidence(view, steps, norm, rules):
        scores: dict[str, list[Score]] = defaultdict(list)
        for score in view.scores:
            if score.span_id:
                scores[score.span_id].append(score)
        loops += handoffs.find(steps, rules)
        for lane in lanes(view, steps):
            made = list(moves(view, lane))
            loops += repeats.find(made, lane, rules)
            loops += errors.find(made, lane, rules)
            loops += errors.find_unchanged_failure(made, lane, rules)
            loops += reflexion.find(series(lane, scores, settings), lane, rules)
            loops += unusual.by_structure(view, made, lane, norm, rules)
    groups = report.distinct(loops)
    runaway = unusual.runaway(view, steps, norm, rules) if norm else None
    if runaway and not groups:
        groups = [[runaway]]
    if not groups:
        return Assessment()
    findings = [report.finding(view, group, ordinal) for ordinal, group in enumerate(groups)]
    if runaway:  # a pattern explains a runaway: it is the same loop, and was known from the earlier moment
        findings[0].detected_at = min(findings[0].detected_at, runaway.decisive.ended_at)
    ongoing = [any(loop.ongoing for loop in group) for group in groups]
    latest = max(range(len(groups)), key=lambda at: (ongoing[at], at))
    verdict = LoopVerdict(
        looping=ongoing[latest],
        pattern=groups[latest][0].pattern,
        subject=findings[latest].subject,
        rounds=findings[latest].evidence["rounds"],
        confidence=findings[latest].confidence,
        finding_id=findings[latest].id,
    )
    return Assessment(findings=findings, details={"loop": msgspec.to_builtins(verdict)})


def _has_evidence(view: RunView, steps: list[Step], norm: Norm | None, rules: LoopSettings) -> bool:
    """Without content, only errors, handoffs or an unusual length can show a pattern."""
    return (
        any(step.content for step in steps)
        or sum(bool(step.error) for step in steps) >= rules.repeats
        or any(map(handoffs.names_handoff, {tool.tool or tool.name for tool in view.tools}))
        or unusual.may_show_structure(view, norm)
    )
