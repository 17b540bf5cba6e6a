"""Whether a failed run was failed by its model or by its environment. A heuristic."""

import re
from collections.abc import Sequence
from enum import StrEnum

import msgspec

from fleetlens_analytics.baselines.visible_work import SHOWS_WORK, worked
from fleetlens_analytics.detectors.detector import Assessment
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.run import Outcome, Run
from fleetlens_core.model.step import ErrorClass, Step, StepKind
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

DETAILS = "environment"
ENVIRONMENT_FAILURE_RATE = "environment_failure_rate"

_OUTAGES = (ErrorClass.TIMEOUT, ErrorClass.RATE_LIMIT, ErrorClass.SERVER)
_INFRASTRUCTURE = re.compile(
    r"OOMKilled|\bevicted\b|preempted|ImagePull|ErrImage|no space left on device|docker daemon"
    r"|name resolution|ENOTFOUND|EAI_AGAIN|(network|host) is unreachable|no route to host|ConnectError"
    r"|CUDA error|NCCL|\bECC error"
    r"|(sandbox|container|\bpod\b).{0,40}(died|crash|killed|lost|unavailable|unreachable|not (running|ready)"
    r"|failed to (start|boot))|(failed|unable) to (start|create|provision).{0,20}(sandbox|container|pod\b)",
    re.IGNORECASE,
)
_HARNESS = re.compile(r"sandbox|container|provision|(?<![a-z])(env|environment|pod|setup)(?![a-z])", re.I)
_BRIEF = 300  # characters; a longer result that speaks of an outage is more likely a log or source code
_MOST_NAMES = 20
_WORDS = {
    "timeout": "a time-out",
    "rate_limit": "a rate limit",
    "server": "a server or connection error",
    "infrastructure": "a fault of its sandbox, host or network",
    "outage": "a result that reports an outage",
}


class Cause(StrEnum):
    MODEL = "model"
    ENVIRONMENT = "environment"
    UNKNOWN = "unknown"


class Blow(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """An error of the environment that the run did not get past."""

    error: str
    tool: str = ""
    provider: str = ""


class Blame(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """A run's `details["environment"]`."""

    tools: list[str] = []
    providers: list[str] = []
    """What the run depended on."""
    blow: Blow | None = None
    """Also on a run that is not known to have failed, since its score may come later or never."""
    cause: Cause | None = None
    reason: str = ""


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    has_failed = run.outcome is Outcome.FAILED or run.failing_score
    broken = _broken(view)
    blame = Blame(
        tools=sorted({tool.tool for tool in view.tools if tool.tool})[:_MOST_NAMES],
        providers=sorted({call.provider for call in view.calls if call.provider})[:_MOST_NAMES],
    )
    if has_failed or not run.scores:
        blame.blow = (_blow(view, broken) if broken else None) or _idle(run, learned)
    found = Assessment()
    if has_failed:
        blame.cause, blame.reason = _cause(view, blame.blow, broken)
        found.measures["environment_failure"] = float(blame.cause is Cause.ENVIRONMENT)
        found.gaps = _gaps(view, blame.cause)
    found.details[DETAILS] = msgspec.to_builtins(blame)
    return found


def _error(step: Step) -> str:
    if step.error in _OUTAGES:
        return step.error.value
    if step.error is ErrorClass.OTHER and _INFRASTRUCTURE.search(f"{step.error_type} {step.error_message}"):
        return "infrastructure"
    return ""


def _broken(view: RunView) -> dict[tuple[StepKind, str], str]:
    """The environment's errors by step. A tool recovered from messages shares its id with a call."""
    broken = {
        (step.kind, step.span_id): error
        for step in (*view.steps.values(), *view.calls, *view.tools)
        if step.error and (error := _error(step))
    }
    # A tool often wraps its client's time-out in an error of its own.
    inner = {view.steps[span_id].parent_span_id: error for (_, span_id), error in broken.items()}
    for tool in view.tools:
        result = tool.content.result if tool.content else None
        if failed(tool) and tool.span_id in inner:
            broken.setdefault((tool.kind, tool.span_id), inner[tool.span_id])
        elif result and result.chars <= _BRIEF and Mark.OUTAGE in result.marks:
            broken.setdefault((tool.kind, tool.span_id), "outage")
    return broken


def _blow(view: RunView, broken: dict[tuple[StepKind, str], str]) -> Blow | None:
    run = view.run
    if run.failure == ErrorClass.CONTEXT_LENGTH:
        return None
    last_call = max(view.calls, key=lambda call: (call.ended_at, not failed(call)), default=None)
    if last_call and (error := broken.get((last_call.kind, last_call.span_id))):
        return Blow(error=error, provider=last_call.provider)
    # One error on the way to a step limit is bad luck. Spending the last steps on retries is not.
    tries = 2 if run.failure == ErrorClass.STEP_LIMIT else 1
    for steps in (view.tools, _harness_steps(view)):
        if step := _stopped_at(steps, broken, tries):
            return Blow(error=broken[step.kind, step.span_id], tool=step.tool)
    if run.outcome is not Outcome.FAILED or run.failure == ErrorClass.STEP_LIMIT:
        return None
    last_success = max((s.ended_at for s in (*view.calls, *view.tools) if not failed(s)), default=-1)
    for (kind, span_id), error in broken.items():
        # A run that works until its own deadline may just be slow.
        deadline = error == ErrorClass.TIMEOUT and last_success >= 0
        above = kind not in (StepKind.LLM, StepKind.TOOL)
        if above and not deadline and view.steps[span_id].ended_at >= last_success:
            return Blow(error=error)
    return None


def _harness_steps(view: RunView) -> list[Step]:
    """Spans such as `sandbox.start`. A cache or an analytics call can fail without harming the run."""
    return [s for s in view.steps.values() if s.kind is StepKind.OTHER and _HARNESS.search(s.name)]


def _stopped_at(steps: Sequence[Step], broken: dict[tuple[StepKind, str], str], tries: int) -> Step | None:
    """A step that never worked again, after which at most one other did: a `submit`, or a clean-up."""
    later: list[str] = []
    errors: list[Step] = []
    for step in reversed(steps):
        name = step.tool or step.name
        if (step.kind, step.span_id) not in broken:
            later.append(name)
        elif name not in later:
            errors.append(step)
        if len(later) > 1:
            break
    return errors[0] if len(errors) >= tries else None


def _idle(run: Run, learned: Learned) -> Blow | None:
    """Only where the agent's other runs show their work: some harnesses trace nothing but the score."""
    zero = run.failing_score and min(run.scores.values(), default=1) == 0
    if zero and run.has_root and not worked(run) and run.failure != ErrorClass.CONTEXT_LENGTH:
        return Blow(error="no_work") if learned.get(SHOWS_WORK, run.agent, bool) else None
    return None


def _cause(view: RunView, blow: Blow | None, broken: dict[tuple[StepKind, str], str]) -> tuple[Cause, str]:
    run = view.run
    if blow and blow.error == "no_work":
        return Cause.ENVIRONMENT, "It scored zero with no work done."
    if blow:
        where = f" in the tool {blow.tool}" if blow.tool else f" at {blow.provider}" if blow.provider else ""
        return Cause.ENVIRONMENT, f"It did not get past {_WORDS[blow.error]}{where}."
    if run.failure == ErrorClass.CONTEXT_LENGTH:
        return Cause.MODEL, "It exhausted its context."
    if run.failure == ErrorClass.STEP_LIMIT:
        return Cause.MODEL, "It reached its step limit."
    if run.outcome is Outcome.FAILED:
        if run.measures.get("malformed"):
            return Cause.MODEL, "Its output could not be parsed."
        return Cause.UNKNOWN, "Its error points to neither the model nor the environment."
    if not worked(run):
        return Cause.UNKNOWN, "Its score fails, and its spans show no work."
    last_uses = {tool.tool: tool for tool in view.tools}.values()
    if any((tool.kind, tool.span_id) in broken for tool in last_uses):
        return Cause.UNKNOWN, "Its score fails, after it went on without a tool that was down."
    return Cause.MODEL, "It did its work, and its score fails."


def _gaps(view: RunView, cause: Cause) -> list[str]:
    if cause is Cause.ENVIRONMENT and "node" not in view.run.dimensions:
        return [Gap.NO_NODE.value]
    said = any(step.error_type or step.error_message for step in view.steps.values())
    mute = cause is Cause.UNKNOWN and view.run.outcome is Outcome.FAILED and not said
    return [Gap.UNEXPLAINED_FAILURE.value] if mute else []
