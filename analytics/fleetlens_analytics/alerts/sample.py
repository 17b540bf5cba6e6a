"""A made-up notification, to show that a destination works."""

import secrets

import msgspec

from fleetlens_analytics.alerts.destination import Destination
from fleetlens_analytics.alerts.sending import Client, Reply, send
from fleetlens_analytics.alerts.wording import word
from fleetlens_core.clock import Clock
from fleetlens_core.model.incident import Impact, Incident, Severity
from fleetlens_core.model.incident_notification import Announced, Event, Message, Notification
from fleetlens_core.model.kinds import Kind


def send_sample(destination: Destination, base_url: str, clock: Clock) -> Reply:
    """Where the sample opens an alert, a second request resolves it."""
    events = (Event.TEST, Event.RESOLVED) if destination.keeps_alerts else (Event.TEST,)
    incident = _incident(clock.now())
    announced = Announced(severity=incident.severity, agent=incident.agent, environment="")
    client = Client()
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
        wording = word(msgspec.structs.replace(notification, event=Event.TEST), base_url)
        reply = send(client, destination, destination.request(notification, wording, now), now)
        if reply.error:
            break
    return reply


def _incident(now: int) -> Incident:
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
