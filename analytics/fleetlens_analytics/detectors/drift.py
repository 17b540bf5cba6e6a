"""Declares drift, and records the facts about a run that `cohorts/drift` compares. None of them is text."""

from collections import Counter
from typing import Any

from fleetlens_analytics.detectors.detector import Assessment, Detector
from fleetlens_analytics.runs.merging import failed
from fleetlens_analytics.runs.view import RunView
from fleetlens_analytics.symptoms.ending import ending, is_reply
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import State
from fleetlens_core.queries.summaries.drift import BEHAVIOUR
from fleetlens_core.settings import Settings

_MAX_TOOLS = 30
_MAX_NAME_LENGTH = 80


def behaviour(view: RunView) -> dict[str, Any]:
    """Return the calls of each tool, and how the run ended for its user. What is not known is left out."""
    facts: dict[str, Any] = {}
    tools = Counter(step.tool[:_MAX_NAME_LENGTH] for step in view.tools)
    if view.run.tool_calls is not None and "" not in tools and len(tools) <= _MAX_TOOLS:
        facts["tools"] = dict(sorted(tools.items()))
    end = ending(view)
    if (call := end.call) and not failed(call):
        if call.finish_reason:
            facts["finish_reason"] = call.finish_reason[:_MAX_NAME_LENGTH]
        if call.output_tokens is not None:
            facts["reply_tokens"] = call.output_tokens
        if is_reply(call) and call.content and call.content.blank:
            facts["reply_chars"] = 0
    if end.reply:
        facts["reply_chars"] = end.reply.chars
    return facts


def _assess(view: RunView, settings: Settings, learned: Learned) -> Assessment:
    return Assessment(details={BEHAVIOUR: behaviour(view)} if view.run.state is State.COMPLETE else {})


DETECTOR = Detector(kind=Kind.DRIFT, title="Drift", joins_incidents=False, assess=_assess)
