"""Posts a versioned JSON payload, signed as the Standard Webhooks specification describes."""

import base64
import binascii
from contextlib import suppress
from typing import Any

import msgspec
from standardwebhooks.webhooks import Webhook as Signer

from fleetlens_analytics.alerts.destinations.base import Destination, Request
from fleetlens_analytics.alerts.wording import AlertText
from fleetlens_core.clock import SECOND, rfc3339, to_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.notification import Notification
from fleetlens_core.settings.alerts import DestinationSettings

PAYLOAD_VERSION = 1
"""Fields may be added within a version. Removing a field, or changing its meaning, needs a new version."""

_PREFIX = "whsec_"


def _signing_keys(secret: str) -> list[bytes]:
    """Return the keys to sign with.

    A secret without the prefix is ambiguous: libraries decode it as base64, but people expect it to be used
    as text. Requests are signed with both keys, so that either kind of receiver can verify them.
    """
    if secret.startswith(_PREFIX):
        with suppress(ValueError):
            text = secret.removeprefix(_PREFIX).rstrip("=")
            if key := base64.b64decode(text + "=" * (-len(text) % 4), validate=True):
                return [key]
        raise FleetlensError(
            f"secret must be base64 after {_PREFIX}; make one with `openssl rand -base64 32`"
        )
    decoded = b""
    with suppress(binascii.Error, ValueError):
        decoded = base64.b64decode(secret + "==")
    return [key for key in (decoded, secret.encode(errors="surrogateescape")) if key]


class Webhook(Destination):
    no_retry_statuses = frozenset[int]()  # the specification says to retry every status except 2xx

    def __init__(self, settings: DestinationSettings) -> None:
        super().__init__(settings)
        self._signers = (
            [Signer(key) for key in _signing_keys(settings.secret.read())] if settings.secret else []
        )

    def build_request(self, notification: Notification, text: AlertText, now: int) -> Request:
        body = msgspec.json.encode(_payload(notification, text))
        headers = {"webhook-id": notification.id, "webhook-timestamp": str(now // SECOND)}
        if self._signers:
            signatures = (
                each.sign(notification.id, to_datetime(now), body.decode()) for each in self._signers
            )
            headers["webhook-signature"] = " ".join(signatures)
        return Request(body, headers)


def _payload(notification: Notification, text: AlertText) -> dict[str, Any]:
    incident = notification.message.incident
    return {
        "version": PAYLOAD_VERSION,
        "id": notification.id,
        "type": f"incident.{notification.event}",
        "timestamp": rfc3339(notification.created_at),
        "data": {
            "id": incident.id,
            "kind": incident.kind,
            "status": incident.status,
            "resolution": incident.resolution or None,
            "severity": incident.severity,
            "reasons": incident.reasons,
            "confidence": "high" if incident.sure else "low",
            "title": text.title,
            "summary": text.summary,
            "facts": text.facts,
            "agent": incident.agent or None,
            "environment": incident.environment or None,
            "subject": incident.subject or None,
            "cohort": incident.cohort or None,
            "metric": incident.metric or None,
            "impact": incident.impact,
            "occurrence": incident.occurrence,
            "started_at": rfc3339(incident.started_at),
            "ended_at": None if incident.ended_at is None else rfc3339(incident.ended_at),
            "url": text.url,
            "examples": [
                {"trace_id": trace_id, "url": url}
                for trace_id, url in zip(incident.examples, text.example_urls, strict=True)
            ],
        },
    }
