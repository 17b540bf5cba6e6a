"""The outbox, and the attempts to deliver it."""

from enum import StrEnum

import msgspec

from fleetlens_core.rows import Row
from fleetlens_core.rows.incident import Incident, Severity


class Event(StrEnum):
    OPENED = "opened"
    ESCALATED = "escalated"
    ACKNOWLEDGED = "acknowledged"
    RESOLVED = "resolved"
    TEST = "test"


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Announced(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """What a destination knows an incident as. It changes only when the incident escalates."""

    severity: Severity
    agent: str
    environment: str


class Message(msgspec.Struct, kw_only=True, gc=False):
    """Fixed when the notification is made, so every attempt says the same."""

    incident: Incident
    announced: Announced
    replaces: Announced | None = None
    note: str = ""
    """What the operator wrote on acknowledging or closing."""
    earlier_note: str = ""
    """The latest note on the occurrence before."""


class Notification(Row, kw_only=True):
    """One event of one incident, for one destination."""

    json_fields = ("message",)

    id: str
    incident_id: str
    destination: str
    event: Event
    sequence: int
    """Its place among the incident's notifications to this destination, which are sent in order."""
    message: Message
    created_at: int
    state: DeliveryState = DeliveryState.PENDING
    attempts: int = 0
    next_attempt_at: int = 0
    version: int = 0


class Attempt(Row, kw_only=True):
    notification_id: str
    attempted_at: int
    status_code: int | None = None
    error: str = ""
    """Empty if it was delivered. Never the URL or the reply's body, which may hold a secret."""
