"""Incidents as the API shows them. What is not known is null."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from fleetlens_analytics.incidents.reads import IncidentView
from fleetlens_api.models import Model
from fleetlens_api.models.kinds import IncidentKind
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.incident import ActionKind, IncidentStatus, Resolution, Severity

Id = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$", description="32 hex digits.")]


class Remark(Model):
    author: Annotated[str, Field(max_length=200)] | None = None
    """Who is acting. Taken on trust."""
    note: Annotated[str, Field(max_length=4000)] | None = None
    """What was found or done."""


class Action(Remark):
    kind: ActionKind
    created_at: datetime
    ends_at: datetime | None
    """For a `silence`: when it ends, or ended."""


class Impact(Model):
    findings: int
    sessions: int | None
    """In all. A run with no session counts as one."""
    wasted_usd: float | None
    recent_sessions: int | None
    """In the 15 minutes up to the latest finding."""
    session_share: float | None
    """Of the agent's sessions in those 15 minutes, or the cohort's share."""
    effect: float | None
    """As in the finding."""
    incidents: int | None
    """For a flood summary, how many incidents it counts. Null for any other incident."""


class Incident(Model):
    """One occurrence of a problem."""

    id: str
    kind: IncidentKind
    title: str
    summary: str
    """That of the latest finding."""
    status: IncidentStatus
    resolution: Resolution | None
    """Why it ended. Only `recovered` says that the problem went away."""
    severity: Severity
    """The highest that it has reached."""
    reasons: list[str]
    """Why it has that severity."""
    confidence: Confidence
    background: bool
    """Whether its rate is usual for the agent."""
    agent: str | None
    """The service, until a run's agent is known. Null for an incident across agents."""
    environment: str | None
    subject: str | None
    """The tool, model or rule."""
    cohort: dict[str, str] | None
    metric: str | None
    impact: Impact
    examples: list[str]
    """Trace ids."""
    occurrence: int
    """1 the first time."""
    started_at: datetime
    """When the problem began, by the runs' own times."""
    opened_at: datetime
    last_seen: datetime
    ended_at: datetime | None
    silenced_until: datetime | None
    actions: list[Action]
    """Oldest first. Every silence that covered the incident is among them."""


class HeldBack(Model):
    """A destination that was not sent an incident singly, because of a limit."""

    destination: str
    flood_id: str | None
    """The flood summary that counts it. Null for old evidence, which is only listed."""
    created_at: datetime


class IncidentDetail(Incident):
    held_back: list[HeldBack]
    earlier: list[Incident]
    """Up to 20 earlier occurrences, newest first. Those with notes are preferred."""


def incident_model(view: IncidentView) -> Incident:
    incident = view.incident
    return Incident(
        id=incident.id,
        kind=incident.kind,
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
                kind=each.kind,
                author=each.author or None,
                note=each.note or None,
                created_at=to_datetime(each.created_at),
                ends_at=to_datetime(view.silences[each.id].ends_at) if each.id in view.silences else None,
            )
            for each in view.actions
        ],
    )
