"""Notifications about incidents, and the attempts to deliver them.

The table of notifications is called the outbox. The incidents job adds to it, and the notifier sends it.
"""

from enum import StrEnum

import msgspec

from fleetlens_core.model import Row
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.kinds import Kind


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
    """The incident ended while a silence was holding the notification back."""


class AlertLabels(msgspec.Struct, kw_only=True, frozen=True, gc=False):
    """The values by which a destination identifies an alert. They change only on an escalation."""

    severity: Severity
    agent: str
    environment: str
    kind: Kind | None = None
    """None stands for the incident's kind, as in a notification from an earlier release."""


class Message(msgspec.Struct, kw_only=True, gc=False):
    """A notification's content. It never changes, so every delivery attempt says the same thing."""

    incident: Incident
    announced: AlertLabels
    replaces: AlertLabels | None = None
    """For an escalation, the labels that the alert had before."""
    note: str = ""
    """What the operator wrote when acknowledging, closing or accepting the incident."""
    earlier_note: str = ""
    """The latest note on an earlier occurrence of the same problem."""


class Notification(Row, kw_only=True):
    """One event of one incident, for one destination."""

    json_fields = ("message",)

    id: str
    incident_id: str
    destination: str
    event: Event
    sequence: int
    """Numbers the notifications of one incident and destination. They are sent in this order."""
    message: Message
    created_at: int
    state: DeliveryState = DeliveryState.PENDING
    attempts: int = 0
    next_attempt_at: int = 0
    version: int = 0


class AlertDecision(Row, kw_only=True):
    """Records whether an incident was sent to a destination, or held back by a rate limit.

    A later decision about the same incident and destination replaces this one.
    """

    incident_id: str
    destination: str
    sent: bool
    flood_id: str
    """The flood summary that counts the incident. Empty if the incident was sent, or is `late`."""
    severity: Severity
    late: bool
    limits: list[str]
    """The keys of the rate limits that the incident counts against."""
    created_at: int
    version: int


class DeliveryAttempt(Row, kw_only=True):
    notification_id: str
    attempted_at: int
    status_code: int | None = None
    error: str = ""
    """Empty on success. It never quotes the URL or the reply's body, because either may hold a secret."""
