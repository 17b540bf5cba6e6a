"""`replay_divergence`: one message, handled by two runs that acted differently or acted twice."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from fleetlens_analytics.detectors.detector import Assessment, Detector, RateMetric
from fleetlens_analytics.detectors.repeated.closed import Closed
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.finding import Confidence, Finding, finding_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.note import Note
from fleetlens_core.model.run import Outcome
from fleetlens_core.model.step import ErrorClass, Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

LABEL = "message_id"
KIND = Kind.REPLAY_DIVERGENCE
MOST_MESSAGES = 100_000

_MOST_ACTIONS = 32
_MOST_DELIVERIES = 8
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READING = "get read list view search find lookup look fetch query check describe show count verify preview"
_ACTING = (
    "send post publish notify email reply create add insert update set write save upload delete remove"
    " cancel charge refund pay transfer issue book reserve place approve reject deploy merge push schedule"
    " assign escalate close ship credit debit grant revoke"
)
_REFUSED = frozenset((Mark.ERROR, Mark.OUTAGE))


class _Action(NamedTuple):
    tool: str
    arguments: int | None
    side_effect: bool


class _Delivery(NamedTuple):
    started_at: int
    trace_id: str
    finished: bool
    actions: tuple[_Action, ...]


def assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    run = view.run
    if LABEL not in run.labels:
        return Assessment()
    if run.tool_calls is None and run.llm_calls:
        return Assessment(gaps=[Gap.NO_ACTIONS.value])
    named = settings.checks.side_effects
    actions = dict.fromkeys(_action(tool, named) for tool in view.tools if _succeeded(tool))
    paused = any(step.error is ErrorClass.CONTROL_FLOW for step in view.steps.values())
    details = {
        "finished": run.outcome is Outcome.OK and not paused,
        "actions": sorted(actions, key=lambda action: not action.side_effect)[:_MOST_ACTIONS],
    }
    findings = [_finding(view, note.value, named) for note in view.notes if note.kind == KIND]
    return Assessment(findings=findings, details={KIND.value: details})


def _succeeded(tool: Step) -> bool:
    result = tool.content.result if tool.content else None
    return bool(tool.tool) and not failed(tool) and not (result and _REFUSED.intersection(result.marks))


def _action(tool: Step, named: Mapping[str, bool]) -> _Action:
    sent = tool.content.arguments if tool.content else None
    arguments = sent.loose or sent.fingerprint if sent else None
    return _Action(tool.tool, arguments, named.get(tool.tool, _sounds_like_acting(tool.tool)))


@lru_cache(maxsize=1024)
def _sounds_like_acting(tool: str) -> bool:
    """`refund_status` and `email_search` read, and so does any name with a reading verb in it."""
    words = {word.lower() for word in _WORD.findall(tool)}
    reads = words & {*_READING.split(), "status", "policy", "history", "info", "details"}
    return not reads and not words.isdisjoint(_ACTING.split())


def _finding(view: RunView, clash: dict[str, Any], named: Mapping[str, bool]) -> Finding:
    run, tool = view.run, clash["tool"]
    repeated = clash["reason"] == "repeated_side_effect"
    what = f"both called {tool} alike" if repeated else f"the two acted differently, first in {tool}"
    guess = " That this tool has a side effect is a heuristic, from its name."
    heuristic = clash["side_effect"] and tool not in named
    return Finding(
        id=finding_id(KIND, run.trace_id),
        kind=KIND,
        summary=f"An earlier run handled the same message, and {what}." + guess * heuristic,
        detected_at=run.ended_at,
        evidence={**clash, "message_id": run.labels[LABEL], "heuristic": heuristic},
        confidence=Confidence.HIGH if clash["side_effect"] else Confidence.LOW,
        subject=tool if clash["side_effect"] else "",
        span_id=next((step.span_id for step in view.tools if step.tool == tool), ""),
        examples=[clash["other_trace_id"]],
    )


class Messages:
    """Another agent, or the same one in staging, may take the same message: that is no replay."""

    def __init__(self) -> None:
        self._deliveries: OrderedDict[tuple[str, str, str], list[_Delivery]] = OrderedDict()
        self._noted: OrderedDict[str, None] = OrderedDict()

    def remember(self, runs: list[Closed]) -> None:
        for run in runs:
            self._add(run)

    def observe(self, runs: list[Closed]) -> list[Note]:
        notes = []
        for run in runs:
            for earlier, later in self._add(run):
                if later.trace_id not in self._noted and (clash := _clash(earlier, later)):
                    notes.append(Note(trace_id=later.trace_id, kind=KIND, value=clash))
                    self._noted[later.trace_id] = None
        for held in (self._deliveries, self._noted):
            while len(held) > MOST_MESSAGES:
                held.popitem(last=False)
        return notes

    def _add(self, run: Closed) -> list[list[_Delivery]]:
        """The run with each other one of its message, by start: one that crashed closes after its retry."""
        if KIND in run.finding_kinds:
            self._noted[run.trace_id] = None
        if not (details := run.details.get(KIND)):
            return []
        actions = tuple(map(_Action._make, details["actions"]))
        new = _Delivery(run.started_at, run.trace_id, details["finished"], actions)
        key = run.agent, run.environment, run.labels[LABEL]
        others = [each for each in self._deliveries.pop(key, ()) if each.trace_id != run.trace_id]
        telling = sorted([*others, new], key=lambda each: not any(a.side_effect for a in each.actions))
        self._deliveries[key] = telling[:_MOST_DELIVERIES]
        return [sorted((other, new)) for other in others]


def _clash(earlier: _Delivery, later: _Delivery) -> dict[str, Any] | None:
    effects = [action for action in later.actions if action.side_effect]
    acted = any(action.side_effect for action in earlier.actions)
    if repeated := [action for action in effects if action in earlier.actions]:
        return _described("repeated_side_effect", repeated[0], earlier)
    new = [action for action in later.actions if action not in earlier.actions]
    # A replay that only looks, after the work was done, is how a careful consumer behaves.
    if not new or (acted and not effects):
        return None
    if not earlier.finished:
        # A retry may finish the job, but not do a part of it again in another way.
        done = {action.tool for action in earlier.actions if action.side_effect}
        new = [action for action in effects if action.tool in done]
    return _described("different_actions", new[0], earlier) if new else None


def _described(reason: str, action: _Action, earlier: _Delivery) -> dict[str, Any]:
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
    needs=(Gap.NO_ACTIONS,),
    assess=assess,
)
