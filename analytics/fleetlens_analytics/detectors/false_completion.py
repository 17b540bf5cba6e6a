"""The `false_completion` detector: a run reports success, but its own steps or a grader contradict that."""

import re
from dataclasses import dataclass

from fleetlens_analytics.baselines.visible_work import USES_TOOLS
from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Digest, Mark
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run, RunScore, State
from fleetlens_core.model.score import Source
from fleetlens_core.model.step import NO_CONTENT, ErrorClass, Step
from fleetlens_core.model.stop import STOPPED
from fleetlens_core.settings import Settings

_MAX_CLAIM_CHARS = 300  # a longer reply may itself be the work
_FAILURE_MARKS = frozenset((Mark.FAILED, Mark.ERROR, Mark.REJECTED))
# Shares of an agent's runs that call a tool. From `_OFTEN`, a claim to have acted needs a tool call. From
# `_NEARLY_ALWAYS`, every claim of success needs one, even "You're all set!".
_OFTEN, _NEARLY_ALWAYS = 0.5, 0.8
# Every score that arrives with spans or from a file has the source AGENT, so only its name shows who gave it.
_SELF_SCORE_NAME = re.compile(r"(?<![a-z])self(?![a-z]|.?(harm|consisten))", re.IGNORECASE)
_GRADER_SCORE_NAME = re.compile(r"(?<![a-z])grader", re.IGNORECASE)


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
    # Until the run has closed, the step that did the work or passed the check may still arrive.
    if not run.has_root or run.failure or (run.state is State.OPEN and not run.first_closed):
        return Assessment()
    if STOPPED in run.measures:  # its last reply was not meant to be the last
        return Assessment()
    claim = _success_claim(view)
    found = _grader_disagrees(run, claim[0] if claim else None)
    if not found and not _grader_agrees(run):
        if claim:
            found = _failed_check(view, *claim) or _no_work(view, *claim, learned)
        elif (own := _self_assessments(run)) and not any(score.failing for score in own):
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


def _success_claim(view: RunView) -> tuple[Step, Digest] | None:
    """Return the run's last reply or last tool arguments (as of a `finish` tool), if they claim success."""
    last = [(call, (call.content or NO_CONTENT).output) for call in view.calls[-1:]]
    last += [(tool, (tool.content or NO_CONTENT).arguments) for tool in view.tools[-1:]]
    return next(((step, said) for step, said in last if said and Mark.SUCCESS in said.marks), None)


def _grader_agrees(run: Run) -> bool:
    graded = [s for s in run.score_details if s.source is Source.GRADER and s.quality is not None]
    return bool(graded) and not any(score.failing for score in graded)


def _self_assessments(run: Run) -> list[RunScore]:
    known = (score for score in run.score_details if score.quality is not None)
    return [score for score in known if score.source is Source.AGENT and _SELF_SCORE_NAME.search(score.name)]


def _grader_disagrees(run: Run, claim: Step | None) -> _Contradiction | None:
    """Look for a grader's score that contradicts the run.

    If the run and a grader gave scores with the same name, compare those. Otherwise the grader contradicts
    the run only if all of its scores fail.
    """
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
        own = {score.name: score for score in _self_assessments(run)}
        graded = [s for s in known if s.name not in own and (own or _GRADER_SCORE_NAME.search(s.name))]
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
    """Look for a test, build or lint command that failed and was the last check before the claim."""
    for tool in reversed(view.tools):
        content = tool.content or NO_CONTENT
        argument_marks = content.arguments.marks if content.arguments else ()
        if Mark.EDITS in argument_marks and Mark.TESTED not in said.marks:
            return None  # the edit may have fixed the failure, and the run does not claim to have tested
        if Mark.CHECKS not in argument_marks:
            continue
        failed = content.result is not None and not _FAILURE_MARKS.isdisjoint(content.result.marks)
        if tool.started_at >= claim.ended_at or (not failed and tool.error is not ErrorClass.OTHER):
            return None
        # An error without failed tests may mean that the test runner is missing. The agent may then have run
        # the tests in a way that is not recognised here.
        tests_failed = content.result is not None and Mark.FAILED in content.result.marks
        if not tests_failed and any(_ran_between(other, tool, claim) for other in view.tools):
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
    """Look for a claim of success without any tool call, from an agent whose work needs tools."""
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
    if not needs_tools or (said.chars > _MAX_CLAIM_CHARS and Mark.TESTED not in said.marks):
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
    titles_by_subject={
        "grader_disagrees": "Runs report success, but their grader fails them",
        "last_check_failed": "Runs report success after their last check failed",
        "no_work": "Runs report success without doing the work",
    },
    rate=RateMetric("false_completion_rate"),
    blinded_by=(Gap.NO_TOOL_CONTENT, Gap.NO_TOOL_RESULTS, Gap.NO_REPLY_CONTENT),
    assess=assess,
)
