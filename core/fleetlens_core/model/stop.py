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
STOPPED = "stopped"
"""The key in `Run.measures` of a run whose spans show that it gave up because it was told to stop."""
CALLS_TO_WIND_UP = 3
"""How many more calls a run may start and still have obeyed: the rest of a round, or a last reply."""
WORKING_AT = "working_at"
"""The key in `Run.measures` of the latest time from which the run started over `CALLS_TO_WIND_UP` calls."""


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
    owners: Owners = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop:
    """What a run's events add up to."""

    reason: StopReason
    created_at: int
    author: str
    note: str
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
            stop = replace(stop, reason=StopReason(event.kind), owners=event.owners)
        else:
            stop = Stop(
                reason=StopReason(event.kind),
                created_at=event.created_at,
                author=event.author,
                note=event.note,
                owners=event.owners,
            )
    return replace(stop, told_at=told_at) if stop and (told_at or not stop.withdrawn) else None


class Activity(NamedTuple):
    """The part of a run's summary that shows what it did after a stop."""

    state: State
    whole: bool
    """It has its root span and no orphans."""
    stopped: bool
    working_at: float
    last_seen: int
    owners: Owners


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
    if run.stopped:
        return Obedience.OBEYED if run.whole or run.state is not State.OPEN else Obedience.NOT_KNOWN
    if run.working_at > (stop.told_at or stop.created_at):
        return Obedience.WENT_ON if stop.told_at else Obedience.NEVER_ASKED
    if not run.whole:
        return Obedience.NOT_KNOWN
    return Obedience.OBEYED if stop.told_at and stop.told_at < run.last_seen else Obedience.ENDED_FIRST
