"""Sends alerts to Prometheus Alertmanager's API v2.

Alertmanager identifies an alert by its labels, so any value that may change is sent as an annotation.
"""

from typing import Any

from fleetlens_analytics.alerts.destinations.base import Destination, Request, json_request
from fleetlens_analytics.alerts.wording import AlertText, sanitise
from fleetlens_core.clock import HOUR, SECOND, rfc3339
from fleetlens_core.model.notification import AlertLabels, Event, Notification
from fleetlens_core.settings.alerts import DestinationSettings

_PATH = "/api/v2/alerts"
# Much longer than the time between resends, so that a restart of Fleetlens does not look like a recovery.
_VALID_FOR = HOUR


class Alertmanager(Destination):
    keeps_alerts_open = True
    needs_resending = True

    def __init__(self, settings: DestinationSettings) -> None:
        super().__init__(settings)
        self.url = self.url.copy_with(path=self.url.path.rstrip("/").removesuffix(_PATH) + _PATH)

    def build_request(self, notification: Notification, text: AlertText, now: int) -> Request:
        message = notification.message
        ends_at = notification.created_at if notification.event is Event.RESOLVED else now + _VALID_FOR
        alerts = [_alert(notification, text, message.announced, ends_at)]
        if message.replaces:  # an escalation changes the labels, so end the alert that had the old ones
            alerts.append(_alert(notification, text, message.replaces, notification.created_at))
        return json_request(alerts)


def _alert(
    notification: Notification, text: AlertText, announced: AlertLabels, ends_at: int
) -> dict[str, Any]:
    incident = notification.message.incident
    kind = announced.kind or incident.kind
    labels = {
        "alertname": f"Fleetlens{kind.title().replace('_', '')}",
        "incident": incident.id,
        "kind": kind,
        "severity": announced.severity,
        "agent": sanitise(announced.agent, 200),
        "environment": sanitise(announced.environment, 200),
    }
    facts = (f"{label}: {fact}" for label, fact in text.facts.items())
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {
            "summary": text.title,
            "description": "\n".join([text.summary, *facts]),
            "examples": " ".join(text.example_urls),
        },
        "startsAt": rfc3339(min(incident.started_at, notification.created_at - SECOND)),
        "endsAt": rfc3339(ends_at),
        "generatorURL": text.url,
    }
