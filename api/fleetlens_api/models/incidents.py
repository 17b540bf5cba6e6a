"""Incidents, the silences that mute their alerts, and the deliveries of those alerts."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from fleetlens_analytics.incidents.reads import IncidentView
from fleetlens_api.models.base import (
    DEFAULT_LIMIT,
    Cursor,
    Id,
    IncidentKind,
    Limit,
    Model,
    Since,
    Text,
    Until,
)
from fleetlens_api.models.stops import StopCounts
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.incident import ActionKind, IncidentStatus, Resolution, Severity
from fleetlens_core.model.notification import DeliveryState, Event

_AnyOf = Field(max_length=50, description="Repeat the parameter to match any of several values.")


class IncidentQuery(Model, extra="ignore"):
    """`since` and `until` select the incidents that were open at some time in the range."""

    status: Annotated[list[IncidentStatus], _AnyOf] = []
    severity: Annotated[list[Severity], _AnyOf] = []
    kind: Annotated[list[IncidentKind], _AnyOf] = []
    agent: Annotated[list[Text], _AnyOf] = []
    environment: Annotated[list[Text], _AnyOf] = []
    flood_id: Id | None = None
    """List only the incidents that this flood summary counts."""
    since: Since = None
    until: Until = None
    limit: Limit = DEFAULT_LIMIT
    cursor: Cursor = None


class Remark(Model):
    author: Annotated[str, Field(max_length=200)] | None = None
    """Who is taking the action. It is replaced with the caller's name, unless the caller has none."""
    note: Annotated[str, Field(max_length=4000)] | None = None
    """What was found or done."""


class Action(Remark):
    kind: ActionKind
    created_at: datetime
    ends_at: datetime | None
    """For a `silence` action, when the silence ends or ended."""


class LoggedAction(Model):
    author: str | None
    """The person who was signed in, or the token's name. Null if no token was needed."""
    action: str
    """The operation's id, such as `close_incident`. A page's form adds the button that was pressed."""
    path: str
    """The request's path, which has the id of what was changed."""
    created_at: datetime


class Impact(Model):
    findings: int
    sessions: int | None
    """The total number of affected sessions. A run without a session counts as one session."""
    wasted_usd: float | None
    recent_sessions: int | None
    """The number of sessions affected in the 15 minutes up to the latest finding."""
    session_share: float | None
    """The fraction of the agent's sessions that were affected in those 15 minutes. For a cohort, the fraction
    of sessions that are in the cohort. Null for a limited caller, because it counts every team's."""
    effect: float | None
    """See `effect` in Finding."""
    incidents: int | None
    """For a flood summary, how many incidents it counts. Null for any other incident."""


class Incident(Model):
    """One occurrence of a problem. It groups the findings that have the same cause."""

    id: str
    kind: IncidentKind
    """The kind of the main findings. It changes if a warning comes true, or a loop is found to cause it."""
    kinds: list[str]
    """The kinds of all its findings, such as a regression that consists of the incident's runs."""
    title: str
    summary: str
    """The summary of the latest finding."""
    status: IncidentStatus
    resolution: Resolution | None
    """Why the incident ended. Only `recovered` means that the problem went away."""
    severity: Severity
    """The highest severity that the incident has reached."""
    reasons: list[str]
    """Why the incident has that severity."""
    confidence: Confidence
    background: bool
    """True if the problem occurs at the rate that is usual for the agent."""
    agent: str | None
    """The agent's name, or the service's name until that is known. Null if several agents are affected."""
    environment: str | None
    subject: str | None
    """The tool, model or rule that the incident is about."""
    cohort: dict[str, str] | None
    metric: str | None
    impact: Impact
    examples: list[str]
    """Trace ids of runs that show the problem."""
    occurrence: int
    """1 the first time that the problem occurs, 2 the second time, and so on."""
    started_at: datetime
    """When the problem began, according to the timestamps of the runs."""
    opened_at: datetime
    last_seen: datetime
    ended_at: datetime | None
    silenced_until: datetime | None
    actions: list[Action]
    """What operators did, oldest first. Includes every silence that covered the incident."""
    shared: bool
    """True if some of its runs are known to be outside the caller's limits. The caller can then only stop
    their own runs."""
    in_part: bool
    """True if its title, impact and examples come from only the caller's runs. It is shared, or has open runs
    that have not named their owner yet."""


class HeldBack(Model):
    """A destination that got no separate alert for the incident, because of a limit on alerts."""

    destination: str
    flood_id: str | None
    """The flood summary that counts the incident. Null if no alert was sent because the evidence is old."""
    created_at: datetime


class IncidentDetail(Incident):
    held_back: list[HeldBack]
    stops: StopCounts | None
    """Null if none of the incident's runs has a stop."""
    earlier: list[Incident]
    """Up to 20 earlier occurrences, newest first. If there are more, those with notes are chosen first."""


class IncidentSilence(Remark):
    duration: Annotated[str, Field(max_length=40, examples=["2h"])]
    """For example `30m`, `2h` or `7d`. The maximum is 90 days."""


class NewSilence(IncidentSilence):
    """Silences the incidents that match every given field. With no fields, it silences all incidents."""

    kind: IncidentKind | None = None
    agent: Text | None = None
    environment: Text | None = None


class Silence(Remark):
    id: str
    incident_id: str | None
    """Set if the silence covers only this incident and later occurrences of the same problem."""
    kind: IncidentKind | None
    agent: str | None
    environment: str | None
    created_at: datetime
    ends_at: datetime


class Attempt(Model):
    attempted_at: datetime
    status_code: int | None
    error: str | None


class Delivery(Model):
    """One notification to one destination."""

    id: str
    """Sent as the `webhook-id` header of every attempt."""
    incident_id: str
    destination: str
    """The destination's name in the settings."""
    event: Event
    state: DeliveryState
    created_at: datetime
    next_attempt_at: datetime | None
    """The earliest time of the next attempt. Null unless the delivery is pending."""
    silenced_until: datetime | None
    """Set while a silence delays the delivery."""
    attempt_count: int
    attempts: list[Attempt]
    """The latest 20 attempts, oldest first."""


def incident_model(view: IncidentView) -> Incident:
    incident = view.incident
    return Incident(
        id=incident.id,
        kind=incident.kind,
        kinds=incident.kinds or [incident.kind],
        title=incident.title,
        summary=incident.summary,
        status=incident.status,
        resolution=Resolution(incident.resolution) if incident.resolution else None,
        severity=incident.severity,
        reasons=incident.reasons,
        confidence=Confidence.HIGH if incident.sure else Confidence.LOW,
        background=incident.background,
        agent=incident.agent or None,
        environment=incident.environment or None,
        subject=incident.subject or None,
        cohort=incident.cohort or None,
        metric=incident.metric or None,
        impact=Impact.model_validate(incident.impact, from_attributes=True),
        examples=incident.examples,
        occurrence=incident.occurrence,
        started_at=to_datetime(incident.started_at),
        opened_at=to_datetime(incident.opened_at),
        last_seen=to_datetime(incident.last_seen),
        ended_at=None if incident.ended_at is None else to_datetime(incident.ended_at),
        silenced_until=None if view.silenced_until is None else to_datetime(view.silenced_until),
        actions=[
            Action(
                kind=action.kind,
                author=action.author or None,
                note=action.note or None,
                created_at=to_datetime(action.created_at),
                ends_at=to_datetime(view.silences[action.id].ends_at) if action.id in view.silences else None,
            )
            for action in view.actions
        ],
        shared=view.shared,
        in_part=view.in_part,
    )
