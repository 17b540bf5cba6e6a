"""The outbox, and the attempts to deliver it."""

from enum import StrEnum

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.incident import Incident, Severity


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
    CANCELLED = "cancelled"
    """A silence held it back until its incident had ended."""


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
    """What the operator wrote on acknowledging, closing or accepting."""
    earlier_note: str = ""
    """The latest note on an earlier occurrence."""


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


class Decision(Row, kw_only=True):
    """Whether a destination is sent an incident singly. The latest decision replaces the others."""

    incident_id: str
    destination: str
    sent: bool
    flood_id: str
    """The flood that counts it instead. Empty if it was sent, or is a backfill."""
    severity: Severity
    late: bool
    limits: list[str]
    """The keys of the limits that it counts against."""
    created_at: int
    version: int


class Attempt(Row, kw_only=True):
    notification_id: str
    attempted_at: int
    status_code: int | None = None
    error: str = ""
    """Empty if it was delivered. Never the URL or the reply's body, which may hold a secret."""
