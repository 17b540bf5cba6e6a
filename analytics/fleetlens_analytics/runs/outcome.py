"""Decides whether a run failed, assuming that no more spans will come. The root's status is not enough."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.tree import Tree
from fleetlens_core.model.run import Outcome
from fleetlens_core.model.step import ErrorClass, Step, StepKind

_PROVIDER_ERRORS = (ErrorClass.CONTEXT_LENGTH, ErrorClass.RATE_LIMIT, ErrorClass.SERVER, ErrorClass.TIMEOUT)


def with_provider_error(calls: list[Step], steps: Mapping[str, Step], tree: Tree) -> list[Step]:
    """Copy the provider's error to the last call from an ancestor span.

    Some SDKs record only a status code on the call, and put the provider's message on a span above it.
    """
    last = max(calls, key=_by_end) if any(call.error for call in calls) else None
    if last is None or last.error is not ErrorClass.OTHER or last.error_message:
        return calls
    at = last.span_id
    while at := tree.parents.get(at, ""):
        above = steps[at]
        if above.error in _PROVIDER_ERRORS:
            known = replace(last, error=above.error, error_message=above.error_message)
            return [known if call is last else call for call in calls]
    return calls


def outcome(
    steps: Mapping[str, Step], tree: Tree, calls: Sequence[Step], tools: Sequence[Step]
) -> tuple[Outcome, ErrorClass]:
    """Return the outcome, and the error class that failed the run. A specific class wins over `OTHER`."""
    causes = [step.error for step in _unrecovered(steps, tree, calls)]
    if _stopped_midway(steps, tree, calls, tools) or _forced_to_answer(steps, tree, calls):
        causes.append(ErrorClass.STEP_LIMIT)
    if causes:
        return Outcome.FAILED, min(causes, key=lambda cause: cause is ErrorClass.OTHER)
    return (Outcome.OK if tree.roots else Outcome.UNKNOWN), ErrorClass.NONE


def _by_end(step: Step) -> tuple[int, bool, str]:
    return step.ended_at, not failed(step), step.span_id


def _unrecovered(steps: Mapping[str, Step], tree: Tree, calls: Sequence[Step]) -> list[Step]:
    """Return the failed steps that no successful call followed, with the most informative first."""
    errors = [step for step in steps.values() if step.error and failed(step)]
    if not errors:
        return []
    calls = [call for call in calls if not call.thread] or calls  # a side task may fail after the answer
    last_success = max((call.ended_at for call in calls if not failed(call)), default=-1)
    last_agent = max(
        (s.started_at for s in steps.values() if s.kind is StepKind.AGENT and not failed(s)), default=-1
    )
    late = [step for step in errors if step.ended_at >= last_success and step.ended_at > last_agent]
    # If there is no root, the topmost spans that did arrive are used in its place.
    tops = set(tree.roots) or tree.orphans
    last_call = max(calls, key=_by_end, default=None)
    return [
        *(step for step in late if step.error is ErrorClass.STEP_LIMIT and step.kind is not StepKind.TOOL),
        *([last_call] if last_call and failed(last_call) else []),
        *(steps[root] for root in tree.roots[:1] if len(tree.roots) == 1 and failed(steps[root])),
        *(step for step in late if step.span_id in tops and (tree.roots or step.kind is not StepKind.TOOL)),
        *(step for step in late if step.kind is StepKind.AGENT),
    ]


def _stopped_midway(
    steps: Mapping[str, Step], tree: Tree, calls: Sequence[Step], tools: Sequence[Step]
) -> bool:
    """Return True if the agent was cut off: it ended on a call to a tool that ran and that it used before.

    Two normal endings also finish with a tool call. A tool that the agent's client runs has no span, and
    a tool that is meant to end the run is used only once.
    """
    if len(calls) < 2 or not tools or tools[-1].span_id == calls[-1].span_id:
        return False
    if tools[-1].started_at < calls[-1].started_at or all(t.tool != tools[-1].tool for t in tools[:-1]):
        return False
    owner = steps.get(tree.parents.get(calls[-1].span_id, ""))
    return owner is not None and owner.kind is StepKind.AGENT and owner.finish_reason == "tool_calls"


def _forced_to_answer(steps: Mapping[str, Step], tree: Tree, calls: Sequence[Step]) -> bool:
    """Return True if the agent reached its stated step limit, and then made a call outside any step."""
    owner = steps.get(tree.parents.get(calls[-1].span_id, "")) if calls else None
    if owner is None or not owner.max_steps:
        return False
    children = (steps[child] for child in tree.children[owner.span_id])
    return sum(child.kind is StepKind.CHAIN for child in children) >= owner.max_steps
