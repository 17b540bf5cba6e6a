"""Decides from the detectors' results whether a run should stop, according to the setting `stopping`."""

from fleetlens_analytics.detectors.ceilings import CEILINGS_PASSED, possible_agents
from fleetlens_analytics.runs.stops import add_loop_stop_measures
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.loop import LOOPING_SPANS
from fleetlens_core.model.stop import AUTOMATIC_STOP, SPANS_TO_STOP, StopReason
from fleetlens_core.settings import Settings
from fleetlens_core.settings.ceilings import OTHER_AGENTS
from fleetlens_core.settings.stopping import StopSettings


def add_automatic_stop(view: RunView, settings: Settings, learned: Learned) -> None:
    """A ceiling stops the whole trace. A loop stops only the work beneath the spans that drive it."""
    details = view.run.details
    if spans := details.get(LOOPING_SPANS, {}):
        add_loop_stop_measures(view, spans)
    looping = sorted(span_id for span_id, ongoing in spans.items() if ongoing)
    if reason := _reason_to_stop(view, bool(looping), settings, learned):
        details[AUTOMATIC_STOP] = reason.value
        if reason is StopReason.LOOP and "" not in looping:
            details[SPANS_TO_STOP] = looping


def _reason_to_stop(
    view: RunView, is_looping: bool, settings: Settings, learned: Learned
) -> StopReason | None:
    """Until the run's agent is known, it is stopped only if every agent that it may belong to would be."""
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
