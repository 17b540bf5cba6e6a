"""Reads from a run's steps whether it obeyed a stop."""

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.conventions.vocabulary import STOP_SPAN
from fleetlens_core.model.stop import CALLS_TO_WIND_UP, STOPPED, WORKING_AT


def add_stop_measures(view: RunView) -> None:
    """A run that shows a stop and then goes on working has not stopped, and is judged like any other."""
    calls, measures = view.calls or view.tools, view.run.measures
    if len(calls) > CALLS_TO_WIND_UP:
        measures[WORKING_AT] = float(calls[-1 - CALLS_TO_WIND_UP].started_at)
    marker = next((step for step in view.steps.values() if step.name == STOP_SPAN), None)
    if marker and measures.get(WORKING_AT, 0) < marker.started_at:
        measures[STOPPED] = 1
