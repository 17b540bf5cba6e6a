"""Decides from the detectors' results whether a run should stop, according to the setting `stopping`."""

from fleetlens_analytics.detectors.ceilings import CEILINGS_PASSED, possible_agents
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.stop import StopReason
from fleetlens_core.settings import Settings
from fleetlens_core.settings.ceilings import OTHER_AGENTS
from fleetlens_core.settings.stopping import StopSettings


def reason_to_stop(view: RunView, settings: Settings, learned: Learned) -> StopReason | None:
    """Until the run's agent is known, it is stopped only if every agent that it may belong to would be."""
    loop = view.run.details.get("loop")
    is_looping = loop and loop["looping"] and loop["confidence"] == Confidence.HIGH
    has_passed = CEILINGS_PASSED in view.run.details
    if not (is_looping or has_passed):
        return None
    default = settings.stopping.get(OTHER_AGENTS, StopSettings())
    rules = [
        settings.stopping.get(each, default) for each in possible_agents(view, settings.stopping, learned)
    ]
    if has_passed and all(rule.ceilings for rule in rules):
        return StopReason.CEILING
    return StopReason.LOOP if is_looping and all(rule.loops for rule in rules) else None
