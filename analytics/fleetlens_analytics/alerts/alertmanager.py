"""Alertmanager's API v2. Labels are an alert's identity, so whatever may change is an annotation."""

from typing import Any

from fleetlens_analytics.alerts.destination import Destination, Request, json_request
from fleetlens_analytics.alerts.wording import Wording, inert
from fleetlens_core.clock import HOUR, SECOND, rfc3339
from fleetlens_core.model.incident_notification import Announced, Event, Notification
from fleetlens_core.settings.alerts import DestinationSettings

_PATH = "/api/v2/alerts"
# Far longer than the time between repeats, so that a restart of Fleetlens does not read as recovery.
_VALID_FOR = HOUR


class Alertmanager(Destination):
    keeps_alerts = True
    repeats = True

    def __init__(self, settings: DestinationSettings) -> None:
        super().__init__(settings)
        self.url = self.url.copy_with(path=self.url.path.rstrip("/").removesuffix(_PATH) + _PATH)

    def request(self, notification: Notification, wording: Wording, now: int) -> Request:
        message = notification.message
        over = notification.created_at
        ends_at = over if notification.event is Event.RESOLVED else now + _VALID_FOR
        alerts = [_alert(notification, wording, message.announced, ends_at)]
        if message.replaces:
            alerts.append(_alert(notification, wording, message.replaces, over))
        return json_request(alerts)


def _alert(
    notification: Notification, wording: Wording, announced: Announced, ends_at: int
) -> dict[str, Any]:
    incident = notification.message.incident
    labels = {
        "alertname": f"Fleetlens{incident.kind.title().replace('_', '')}",
        "incident": incident.id,
        "kind": incident.kind,
        "severity": announced.severity,
        "agent": inert(announced.agent, 200),
        "environment": inert(announced.environment, 200),
    }
    facts = (f"{name}: {text}" for name, text in wording.facts.items())
    return {
        "labels": {name: value for name, value in labels.items() if value},
        "annotations": {
            "summary": wording.title,
            "description": "\n".join([wording.summary, *facts]),
            "examples": " ".join(wording.example_urls),
        },
        "startsAt": rfc3339(min(incident.started_at, notification.created_at - SECOND)),
        "endsAt": rfc3339(ends_at),
        "generatorURL": wording.url,
    }
