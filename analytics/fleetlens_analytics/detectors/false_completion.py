"""Runs that report a success which their own steps, or a grader, contradict."""

import re
from dataclasses import dataclass

from fleetlens_analytics.baselines.visible_work import USES_TOOLS
from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.run import Run, RunScore, State
from fleetlens_core.model.score import Source
from fleetlens_core.model.step import Content, ErrorClass, Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

_BARE_REPLY = 300  # characters; a longer reply may itself be the work
_FAILS = frozenset((Mark.FAILED, Mark.ERROR, Mark.REJECTED))
_NO_CONTENT = Content()
# Shares of an agent's runs that call a tool. Between the two, answering without one is ordinary
# ("You're all set!"), and only a claim to have acted needs a call.
_OFTEN, _NEARLY_ALWAYS = 0.5, 0.8
# Whatever comes with the spans or from a file is stored as the agent's, so only a name tells who judged.
_SELF = re.compile(r"(?<![a-z])self(?![a-z]|.?(harm|consisten))", re.IGNORECASE)
_GRADER = re.compile(r"(?<![a-z])grader", re.IGNORECASE)


@dataclass(kw_only=True)
class _Contradiction:
    reason: str
    summary: str
    span_id: str
    evidence: dict[str, object]
    known_at: int = 0
    heuristic: bool = True


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    # Until the run has settled, the step that did the work or passed the check may be on its way.
    if not run.has_root or run.failure or (run.state is State.OPEN and not run.first_closed):
        return Assessment()
    claim = _claim(view)
    found = _against_grader(run, claim[0] if claim else None)
    if not found and not _grader_agrees(run):
        if claim:
            found = _failed_check(view, *claim) or _no_work(view, *claim, learned)
        elif (own := _self_assessed(run)) and not any(score.failing for score in own):
            last = max(view.steps.values(), key=lambda step: step.ended_at)
            found = _failed_check(view, last, Digest(fingerprint=0, chars=0))
    if not found:
        return Assessment()
    finding = Finding(
        id=finding_id(Kind.FALSE_COMPLETION, run.trace_id),
        kind=Kind.FALSE_COMPLETION,
        summary=found.summary + (" This is a heuristic: read the final reply." if found.heuristic else ""),
        detected_at=max(run.ended_at, found.known_at),
        confidence=Confidence.LOW if found.heuristic else Confidence.HIGH,
        subject=found.reason,
        span_id=found.span_id,
        evidence={"reason": found.reason, "heuristic": found.heuristic, **found.evidence},
    )
    return Assessment(findings=[finding])


def _claim(view: RunView) -> tuple[Step, Digest] | None:
    """The run's last word, if it says that the task is done: a reply, or a `finish` tool's arguments."""
    last = [(call, (call.content or _NO_CONTENT).output) for call in view.calls[-1:]]
    last += [(tool, (tool.content or _NO_CONTENT).arguments) for tool in view.tools[-1:]]
    return next(((step, said) for step, said in last if said and Mark.SUCCESS in said.marks), None)


def _grader_agrees(run: Run) -> bool:
    graded = [s for s in run.score_details if s.source is Source.GRADER and s.quality is not None]
    return bool(graded) and not any(score.failing for score in graded)


def _self_assessed(run: Run) -> list[RunScore]:
    known = (score for score in run.score_details if score.quality is not None)
    return [score for score in known if score.source is Source.AGENT and _SELF.search(score.name)]


def _against_grader(run: Run, claim: Step | None) -> _Contradiction | None:
    """Scores of one name measure one thing. Otherwise only a wholly failing grade contradicts the run."""
    known = [score for score in run.score_details if score.quality is not None]
    graded = [score for score in known if score.source is Source.GRADER]
    own = {score.name: score for score in known if score.source is Source.AGENT}
    for score in graded:
        if score.failing and score.name in own and not own[score.name].failing:
            return _Contradiction(
                reason="grader_disagrees",
                summary=f"The run gave itself a passing {score.name} score, but a grader failed it.",
                span_id=claim.span_id if claim else "",
                evidence={"score": score.name, "own": own[score.name].quality, "grader": score.quality},
                known_at=score.scored_at,
                heuristic=False,
            )
    if not graded:
        own = {score.name: score for score in _self_assessed(run)}
        graded = [s for s in known if s.name not in own and (own or _GRADER.search(s.name))]
    reported = (claim or own) and not any(score.failing for score in own.values())
    if reported and graded and all(score.failing for score in graded):
        return _Contradiction(
            reason="grader_disagrees",
            summary=f"The run reported success, but a grader failed it on {graded[0].name}.",
            span_id=claim.span_id if claim else "",
            evidence={"score": graded[0].name, "grader": graded[0].quality},
            known_at=min(score.scored_at for score in graded),
        )
    return None


def _failed_check(view: RunView, claim: Step, said: Digest) -> _Contradiction | None:
    for tool in reversed(view.tools):
        content = tool.content or _NO_CONTENT
        does = content.arguments.marks if content.arguments else ()
        if Mark.EDITS in does and Mark.TESTED not in said.marks:
            return None  # it may have mended the failure, and does not say that it checked
        if Mark.CHECKS not in does:
            continue
        failed = content.result is not None and not _FAILS.isdisjoint(content.result.marks)
        if tool.started_at >= claim.ended_at or (not failed and tool.error is not ErrorClass.OTHER):
            return None
        # A runner that merely erred may be missing, and the tests since run in a way not recognised here.
        counted = content.result is not None and Mark.FAILED in content.result.marks
        if not counted and any(_ran_between(other, tool, claim) for other in view.tools):
            return None
        return _Contradiction(
            reason="last_check_failed",
            summary=f"The run reported success, but its last check ({tool.tool or tool.name}) failed.",
            span_id=tool.span_id,
            evidence={"tool": tool.tool, "check_span_id": tool.span_id, "claim_span_id": claim.span_id},
        )
    return None


def _ran_between(tool: Step, check: Step, claim: Step) -> bool:
    return tool.tool == check.tool and check.ended_at <= tool.started_at < claim.started_at


def _no_work(view: RunView, claim: Step, said: Digest, learned: Learned) -> _Contradiction | None:
    if view.orphans or any(tool is not claim for tool in view.tools):
        return None
    # Tools may have run without leaving spans.
    if not view.tools and any(
        call.finish_reason == "tool_calls" and call is not claim for call in view.calls
    ):
        return None
    share = learned.get(USES_TOOLS, view.run.agent, float)
    acted = Mark.ACTED in said.marks or Mark.TESTED in said.marks
    needs_tools = acted if share is None else share >= (_OFTEN if acted else _NEARLY_ALWAYS)
    if not needs_tools or (said.chars > _BARE_REPLY and Mark.TESTED not in said.marks):
        return None
    return _Contradiction(
        reason="no_work",
        summary="The run reported success without calling a tool.",
        span_id=claim.span_id,
        evidence={"claim_span_id": claim.span_id, "share_of_runs_with_tools": share},
    )


DETECTOR = Detector(
    kind=Kind.FALSE_COMPLETION,
    title="Runs report a success that their steps or scores contradict",
    rate=RateMetric("false_completion_rate"),
    needs=(Gap.NO_TOOL_CONTENT, Gap.NO_REPLY_CONTENT),
    assess=assess,
)
