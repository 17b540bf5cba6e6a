"""Sends a made-up alert, so that a user can check that a destination works."""

import secrets

import msgspec

from fleetlens_analytics.alerts.destinations.base import Destination
from fleetlens_analytics.alerts.http_client import HttpClient, Reply
from fleetlens_analytics.alerts.wording import alert_text
from fleetlens_core.clock import Clock
from fleetlens_core.model.incident import Impact, Incident, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.notification import AlertLabels, Event, Message, Notification


def send_sample(destination: Destination, base_url: str, clock: Clock) -> Reply:
    """Send the sample. If it opens an alert at the destination, send a second request that resolves it."""
    events = (Event.TEST, Event.RESOLVED) if destination.keeps_alerts_open else (Event.TEST,)
    incident = _sample_incident(clock.now())
    announced = AlertLabels(severity=incident.severity, agent=incident.agent, environment="")
    client = HttpClient()
    for event in events:
        now = clock.now()
        notification = Notification(
            id=f"msg_{secrets.token_hex(16)}",
            incident_id=incident.id,
            destination="",
            event=event,
            sequence=1,
            message=Message(incident=incident, announced=announced),
            created_at=now,
        )
        text = alert_text(msgspec.structs.replace(notification, event=Event.TEST), base_url)
        reply = destination.send(client, notification, text, now)
        if reply.error:
            break
    return reply


def _sample_incident(now: int) -> Incident:
    return Incident(
        id=secrets.token_hex(16),
        kind=Kind.LOOP,
        cause="",
        sequence=1,
        subject="search",
        agent="fleetlens-test",
        agents=["fleetlens-test"],
        title="fleetlens-test: Runs are looping on search",
        summary="This is a sample from `fleetlens alerts test`. Nothing is wrong.",
        severity=Severity.WARNING,
        reasons=["Samples are always warnings"],
        impact=Impact(findings=1, sessions=1),
        started_at=now,
        opened_at=now,
    )
