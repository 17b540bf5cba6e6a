"""The verdict that an agent asks for, and the record of stops."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from fleetlens_api.models.base import Model, TraceId
from fleetlens_core.model.stop import Obedience, StopReason


class RunVerdict(Model):
    """Whether a run should go on. This is not the sampler's decision to keep or drop the trace."""

    trace_id: str
    stop: bool
    reason: StopReason | None
    """Null if the run may go on."""
    span_ids: list[str] | None = None
    """If given, only the work beneath these spans should stop, and the rest of the trace may go on."""


class VerdictQuery(Model):
    trace_ids: Annotated[list[TraceId], Field(max_length=10_000)]


class RunVerdicts(Model):
    items: list[RunVerdict]
    """One for each of `trace_ids`, in the same order."""


class RunStop(Model):
    reason: StopReason
    created_at: datetime
    author: str | None
    """The responder."""
    note: str | None
    withdrawn: bool
    """True if the loop or the ceiling no longer holds, so the verdict is to go on again."""
    told_at: datetime | None
    """When someone first asked for the run's verdict, and was told to stop."""
    obedience: Obedience
    """What the run then did. The values are explained in StopCounts."""


class StopCounts(Model):
    """What the runs of an incident did after a stop, automatic or not. The five counts add up to `runs`.

    A run that had ended before its stop was ordered is not counted.
    """

    runs: int
    obeyed: int
    """They were told to stop, and ended."""
    went_on: int
    """They were told to stop, and started more than three further model calls or tool calls."""
    never_asked: int
    """They started more than three further calls, and have not asked for their verdict."""
    ended_first: int
    """They ended before they were told."""
    not_known: int
    """Their spans show neither an end nor further work, so far."""
    partial: bool
    """True if the incident has over 10,000 runs, and only the latest are counted."""


class RunsStopped(Model):
    stopped: int
    """How many open runs this request stopped. A run that a responder had already stopped is not counted."""
    partial: bool
    """True if the incident has over 100,000 runs, and only the latest were considered."""
    only_own: bool
    """True if the incident also has runs outside the caller's limits. Those were not stopped."""
