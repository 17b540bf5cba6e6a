"""The `replay_divergence` detector: two runs handled one message, and acted differently or acted twice."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Outcome
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.queries.summaries.labelled_runs import MESSAGE_LABEL, LabelledRun
from fleetlens_core.settings import Settings

KIND = Kind.REPLAY_DIVERGENCE
MAX_MESSAGES = 100_000

_MAX_ACTIONS = 32
_MAX_DELIVERIES = 8
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READ_VERBS = (
    "get read list view search find lookup look fetch query check describe show count verify preview"
)
_WRITE_VERBS = (
    "send post publish notify email reply create add insert update set write save upload delete remove"
    " cancel charge refund pay transfer issue book reserve place approve reject deploy merge push schedule"
    " assign escalate close ship credit debit grant revoke"
)
_FAILURE_MARKS = frozenset((Mark.ERROR, Mark.OUTAGE))


class _Action(NamedTuple):
    tool: str
    arguments: int | None
    side_effect: bool


class _Delivery(NamedTuple):
    """One run that handled a message."""

    started_at: int
    trace_id: str
    finished: bool
    actions: tuple[_Action, ...]


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    if MESSAGE_LABEL not in run.labels:
        return Assessment()
    if run.tool_calls is None and run.known_llm_calls != 0:
        return Assessment(gaps=[Gap.NO_ACTIONS.value])
    configured = settings.checks.side_effects
    actions = dict.fromkeys(_action(tool, configured) for tool in view.tools if _succeeded(tool))
    paused = any(step.error is ErrorClass.CONTROL_FLOW for step in view.steps.values())
    details = {
        "finished": run.outcome is Outcome.OK and not paused,
        "actions": sorted(actions, key=lambda action: not action.side_effect)[:_MAX_ACTIONS],
    }
    findings = [_finding(view, note.value, configured) for note in view.notes if note.kind == KIND]
    return Assessment(findings=findings, details={KIND.value: details})


def _succeeded(tool: Step) -> bool:
    result = tool.content.result if tool.content else None
    return bool(tool.tool) and not failed(tool) and not (result and _FAILURE_MARKS.intersection(result.marks))


def _action(tool: Step, configured: Mapping[str, bool]) -> _Action:
    sent = tool.content.arguments if tool.content else None
    arguments = sent.loose or sent.fingerprint if sent else None
    return _Action(tool.tool, arguments, configured.get(tool.tool, _name_suggests_side_effect(tool.tool)))


@lru_cache(maxsize=1024)
def _name_suggests_side_effect(tool: str) -> bool:
    """Return True if the name has a write verb and no read word, unlike `refund_status` or `email_search`."""
    words = {word.lower() for word in _WORD.findall(tool)}
    reads = words & {*_READ_VERBS.split(), "status", "policy", "history", "info", "details"}
    return not reads and not words.isdisjoint(_WRITE_VERBS.split())


def _finding(view: RunView, conflict: dict[str, Any], configured: Mapping[str, bool]) -> Finding:
    run, tool = view.run, conflict["tool"]
    repeated = conflict["reason"] == "repeated_side_effect"
    what = f"both made the same call to {tool}" if repeated else f"the runs first differed at {tool}"
    guess = " This is a heuristic: the tool's name suggests that it has a side effect."
    heuristic = conflict["side_effect"] and tool not in configured
    return Finding(
        id=finding_id(KIND, run.trace_id),
        kind=KIND,
        summary=f"An earlier run handled the same message, and {what}." + guess * heuristic,
        detected_at=run.ended_at,
        evidence={**conflict, "message_id": run.labels[MESSAGE_LABEL], "heuristic": heuristic},
        confidence=Confidence.HIGH if conflict["side_effect"] else Confidence.LOW,
        subject=tool if conflict["side_effect"] else "",
        span_id=next((step.span_id for step in view.tools if step.tool == tool), ""),
        examples=[conflict["other_trace_id"]],
    )


class MessageIndex:
    """The runs that handled each of the latest messages.

    Another agent, or the same agent in another environment, may handle the same message. That is not a
    replay.
    """

    def __init__(self, earlier: Iterable[LabelledRun] = ()) -> None:
        """`earlier` are runs from before a restart. They are indexed but not reported."""
        self._deliveries: OrderedDict[tuple[str, str, str], list[_Delivery]] = OrderedDict()
        self._reported: OrderedDict[str, None] = OrderedDict()
        for run in earlier:
            self._add(run)

    def observe(self, runs: list[LabelledRun]) -> list[Note]:
        notes = []
        for run in runs:
            for earlier, later in self._add(run):
                if later.trace_id not in self._reported and (conflict := _conflict(earlier, later)):
                    notes.append(Note(trace_id=later.trace_id, kind=KIND, value=conflict))
                    self._reported[later.trace_id] = None
        for entries in (self._deliveries, self._reported):
            while len(entries) > MAX_MESSAGES:
                entries.popitem(last=False)
        return notes

    def _add(self, run: LabelledRun) -> list[list[_Delivery]]:
        """Add the run, and return it paired with each other run of the same message.

        Each pair is sorted by start time, because a run that crashed closes later than its retry.
        """
        if KIND in run.finding_kinds:
            self._reported[run.trace_id] = None
        if not (details := run.details.get(KIND)):
            return []
        actions = tuple(map(_Action._make, details["actions"]))
        new = _Delivery(run.started_at, run.trace_id, details["finished"], actions)
        key = run.agent, run.environment, run.labels[MESSAGE_LABEL]
        others = [each for each in self._deliveries.pop(key, ()) if each.trace_id != run.trace_id]
        side_effects_first = sorted(
            [*others, new], key=lambda each: not any(a.side_effect for a in each.actions)
        )
        self._deliveries[key] = side_effects_first[:_MAX_DELIVERIES]
        return [sorted((other, new)) for other in others]


def _conflict(earlier: _Delivery, later: _Delivery) -> dict[str, Any] | None:
    effects = [action for action in later.actions if action.side_effect]
    acted = any(action.side_effect for action in earlier.actions)
    if repeated := [action for action in effects if action in earlier.actions]:
        return _note_value("repeated_side_effect", repeated[0], earlier)
    new = [action for action in later.actions if action not in earlier.actions]
    # A careful consumer only reads when the work has already been done, so that is not a conflict.
    if not new or (acted and not effects):
        return None
    if not earlier.finished:
        # A retry may finish the work, but must not redo a part of it in a different way.
        done = {action.tool for action in earlier.actions if action.side_effect}
        new = [action for action in effects if action.tool in done]
    return _note_value("different_actions", new[0], earlier) if new else None


def _note_value(reason: str, action: _Action, earlier: _Delivery) -> dict[str, Any]:
    return {
        "reason": reason,
        "tool": action.tool,
        "side_effect": action.side_effect,
        "other_trace_id": earlier.trace_id,
    }


DETECTOR = Detector(
    kind=KIND,
    title="Replayed messages led to different or repeated actions",
    rate=RateMetric("replay_divergence_rate", scanned=False),
    blinded_by=(Gap.NO_ACTIONS,),
    assess=assess,
)
