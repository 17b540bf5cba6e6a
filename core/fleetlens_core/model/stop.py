"""Stops: decisions that a run should not go on, and whether its agent obeyed.

The API calls its answer to an agent a *run verdict*. That is unrelated to the sampler's, in `verdict.py`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from fleetlens_core.model import Row
from fleetlens_core.model.owners import Owners
from fleetlens_core.model.run import State

AUTOMATIC_STOP = "automatic_stop"
"""The key in `Run.details` of a `StopReason`, while a loop or a ceiling says that the run should stop."""
SPANS_TO_STOP = "spans_to_stop"
"""The key in `Run.details` of that stop's `span_ids`, unless it is for the whole trace."""
STOPPED = "stopped"
"""The key in `Run.measures` of a run whose spans show that it gave up because it was told to stop."""
CALLS_TO_WIND_UP = 3
"""A run that has obeyed may still start this many model calls, and as many tool calls, to finish up."""
WORKING_AT = "working_at"
"""The key in `Run.measures` of the latest time from which the run started over `CALLS_TO_WIND_UP` calls."""
LOOP_STOPPED, LOOP_WORKING_AT, LOOP_ENDED_AT = "loop_stopped", "loop_working_at", "loop_ended_at"
"""The keys in `Run.measures` of the `Work` beneath the spans that drive a run's confirmed loops."""


class StopReason(StrEnum):
    LOOP = auto()
    CEILING = auto()
    RESPONDER = auto()


class StopEventKind(StrEnum):
    # The first three are the reasons.
    LOOP = auto()
    CEILING = auto()
    RESPONDER = auto()
    WITHDRAWN = auto()
    """The loop or the ceiling no longer holds. A responder's stop is never withdrawn."""
    TOLD = auto()
    """Someone asked for the run's verdict, and was told to stop."""


class StopEvent(Row, kw_only=True):
    """Rows are only appended, so the tracker and any API replica can write them. A repeat changes nothing."""

    trace_id: str
    kind: StopEventKind
    created_at: int
    author: str = ""
    note: str = ""
    span_ids: list[str] = []
    """Only the work beneath these spans should stop. If there are none, the whole trace should."""
    owners: Owners = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop:
    """What a run's events add up to."""

    reason: StopReason
    created_at: int
    author: str
    note: str
    span_ids: list[str]
    owners: Owners
    told_at: int | None = None
    withdrawn: bool = False


def stop_from(events: Iterable[StopEvent]) -> Stop | None:
    """Return None if there is no stop, or it was withdrawn before anyone was told."""
    stop, told_at = None, None
    for event in sorted(events, key=lambda each: each.created_at):
        if event.kind is StopEventKind.TOLD:
            told_at = told_at or event.created_at
        elif stop and stop.reason is StopReason.RESPONDER:
            stop = replace(stop, owners=event.owners)
        elif event.kind is StopEventKind.WITHDRAWN:
            stop = stop and replace(stop, withdrawn=True)
        elif stop and not stop.withdrawn and event.kind is not StopEventKind.RESPONDER:
            stop = replace(stop, reason=StopReason(event.kind), span_ids=event.span_ids, owners=event.owners)
        else:
            stop = Stop(
                reason=StopReason(event.kind),
                created_at=event.created_at,
                author=event.author,
                note=event.note,
                span_ids=event.span_ids,
                owners=event.owners,
            )
    return replace(stop, told_at=told_at) if stop and (told_at or not stop.withdrawn) else None


class Work(NamedTuple):
    """What a run, or a part of it, did. See `STOPPED` and `WORKING_AT`."""

    stopped: bool
    working_at: float
    ended_at: float


class Activity(NamedTuple):
    """The part of a run's summary that shows what it did after a stop."""

    state: State
    whole: bool
    """It has its root span and no orphans."""
    stopped: bool
    working_at: float
    last_seen: int
    owners: Owners
    loop: Work | None
    """Null if the run has no confirmed loop."""

    def ended_before(self, stop: Stop) -> bool:
        """Return True if there was nothing left to stop, as when a loop arrives together with its root."""
        return self.whole and not self.stopped and self.last_seen <= stop.created_at


class Obedience(StrEnum):
    OBEYED = auto()
    WENT_ON = auto()
    NEVER_ASKED = auto()
    ENDED_FIRST = auto()
    NOT_KNOWN = auto()


def obedience(stop: Stop, run: Activity | None) -> Obedience:
    """Judge by the run's spans. Silence proves nothing: spans may be late, or lost with their process."""
    if run is None:
        return Obedience.NOT_KNOWN
    work = Work(run.stopped, run.working_at, run.last_seen)
    if stop.span_ids and run.loop:
        work = run.loop
    if work.stopped:
        return Obedience.OBEYED if run.whole or run.state is not State.OPEN else Obedience.NOT_KNOWN
    if work.working_at > (stop.told_at or stop.created_at):
        return Obedience.WENT_ON if stop.told_at else Obedience.NEVER_ASKED
    if not run.whole:
        return Obedience.NOT_KNOWN
    return Obedience.OBEYED if stop.told_at and stop.told_at < work.ended_at else Obedience.ENDED_FIRST
