"""Reads from a run's steps whether it obeyed a stop."""

from collections import defaultdict
from collections.abc import Collection, Container

from fleetlens_analytics.runs.view import RunView
from fleetlens_core.conventions.vocabulary import STOP_SPAN
from fleetlens_core.model.stop import (
    CALLS_TO_WIND_UP,
    LOOP_ENDED_AT,
    LOOP_STOPPED,
    LOOP_WORKING_AT,
    STOPPED,
    WORKING_AT,
)


def add_stop_measures(view: RunView) -> None:
    """A run that shows a stop and then goes on working has not stopped, and is judged like any other."""
    if working_at := _working_at(view, view.steps):
        view.run.measures[WORKING_AT] = float(working_at)
    if _marked_at(view, view.steps) > working_at:
        view.run.measures[STOPPED] = 1


def add_loop_stop_measures(view: RunView, looping: Collection[str]) -> None:
    """Measure the same for only the work beneath the `looping` spans, because the rest may go on."""
    children: dict[str, list[str]] = defaultdict(list)
    for span_id, step in view.steps.items():
        children[step.parent_span_id].append(span_id)
    parts = [_beneath(span_id, children) if span_id else set(view.steps) for span_id in looping]
    unstopped = [part for part in parts if _marked_at(view, part) <= _working_at(view, part)]
    measures = view.run.measures
    measures[LOOP_STOPPED] = float(not unstopped)
    measures[LOOP_WORKING_AT] = float(max((_working_at(view, part) for part in unstopped), default=0))
    ends = (step.ended_at for span_id, step in view.steps.items() if any(span_id in part for part in parts))
    measures[LOOP_ENDED_AT] = float(max(ends, default=0))


def _working_at(view: RunView, span_ids: Container[str]) -> int:
    """Return the latest time from which over `CALLS_TO_WIND_UP` model calls, or tool calls, started."""
    starts = [
        [step.started_at for step in steps if step.span_id in span_ids] for steps in (view.calls, view.tools)
    ]
    return max((each[-1 - CALLS_TO_WIND_UP] for each in starts if len(each) > CALLS_TO_WIND_UP), default=0)


def _marked_at(view: RunView, span_ids: Container[str]) -> int:
    markers = (step for step in view.steps.values() if step.name == STOP_SPAN and step.span_id in span_ids)
    return max((step.started_at for step in markers), default=0)


def _beneath(top: str, children: dict[str, list[str]]) -> set[str]:
    found, waiting = set(), [top]
    while waiting:
        if (span_id := waiting.pop()) not in found:
            found.add(span_id)
            waiting += children[span_id]
    return found
