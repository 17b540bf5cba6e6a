"""Declares drift, and records the facts about a run that `cohorts/drift` compares. None of them is text."""

from collections import Counter
from typing import Any

from fleetlens_analytics.detectors.detector import Assessment, Detector
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.queries.summaries.drift import BEHAVIOUR
from fleetlens_core.settings import Settings

_MAX_TOOLS = 30
_MAX_NAME_LENGTH = 80


def behaviour(view: RunView) -> dict[str, Any]:
    """Return the calls of each tool, and how the last model call ended. What is not known is left out."""
    facts: dict[str, Any] = {}
    tools = Counter(step.tool[:_MAX_NAME_LENGTH] for step in view.tools)
    if view.run.tool_calls is not None and "" not in tools and len(tools) <= _MAX_TOOLS:
        facts["tools"] = dict(sorted(tools.items()))
    if answered := [call for call in view.calls if not failed(call)]:
        last = max(answered, key=lambda call: call.ended_at)
        if last.finish_reason:
            facts["finish_reason"] = last.finish_reason[:_MAX_NAME_LENGTH]
        if last.output_tokens is not None:
            facts["reply_tokens"] = last.output_tokens
        if last.content and (last.content.output or last.content.blank):
            facts["reply_chars"] = last.content.output.chars if last.content.output else 0
    return facts


def _assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    return Assessment(details={BEHAVIOUR: behaviour(view)} if view.run.state is State.COMPLETE else {})


DETECTOR = Detector(kind=Kind.DRIFT, title="Drift", joins_incidents=False, assess=_assess)
