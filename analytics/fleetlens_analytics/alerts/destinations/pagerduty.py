"""Sends alerts to PagerDuty's Events API v2. All the events of an incident share one deduplication key."""

from typing import Any

from fleetlens_analytics.alerts.destinations.base import Destination, Request, json_request
from fleetlens_analytics.alerts.wording import AlertText, sanitise
from fleetlens_core.clock import rfc3339
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.notification import Event, Notification
from fleetlens_core.settings.alerts import DestinationSettings

_KEY_LENGTH = 32
_ACTIONS = {Event.ACKNOWLEDGED: "acknowledge", Event.RESOLVED: "resolve"}


class PagerDuty(Destination):
    default_url = "https://events.pagerduty.com/v2/enqueue"
    keeps_alerts_open = True

    def __init__(self, settings: DestinationSettings) -> None:
        super().__init__(settings)
        self._routing_key = settings.routing_key.read() if settings.routing_key else ""
        if len(self._routing_key) != _KEY_LENGTH:
            raise FleetlensError(f"routing_key must be an integration key of {_KEY_LENGTH} characters")

    def build_request(self, notification: Notification, text: AlertText, now: int) -> Request:
        incident = notification.message.incident
        event: dict[str, Any] = {
            "routing_key": self._routing_key,
            "event_action": _ACTIONS.get(notification.event, "trigger"),
            "dedup_key": f"fleetlens-{incident.id}",
        }
        if notification.event not in _ACTIONS:
            event["payload"] = {
                "summary": text.headline,
                "source": sanitise(incident.agent, 200) or "fleet",
                "severity": incident.severity,
                "timestamp": rfc3339(incident.started_at),
                "class": incident.kind,
                "custom_details": {"What happened": text.summary, **text.facts},
            }
            event["links"] = [
                {"href": text.url, "text": "Open the incident"},
                *({"href": url, "text": f"Example {n}"} for n, url in enumerate(text.example_urls, 1)),
            ]
        return json_request(event)
