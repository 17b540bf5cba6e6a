"""The base class of every destination. A destination turns a notification into one HTTP POST request."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx
import msgspec

from fleetlens_analytics.alerts.http_client import HttpClient, Reply
from fleetlens_analytics.alerts.wording import AlertText
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.notification import Notification
from fleetlens_core.settings.alerts import DestinationSettings


@dataclass(frozen=True)
class Request:
    body: bytes = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


def json_request(body: object) -> Request:
    return Request(msgspec.json.encode(body))


class Destination(ABC):
    """A subclass implements `build_request`, and overrides the attributes that differ for its service.

    The constructor reads the secrets. If one is unusable, it raises `FleetlensError` without quoting it.
    """

    default_url = ""
    no_retry_statuses: frozenset[int] = frozenset({400, 413})
    """Statuses which mean that this message will never be accepted. Any other failure is retried."""
    requests_per_second = 20
    keeps_alerts_open = False
    """True if the service keeps an alert open until it gets a resolution."""
    needs_resending = False
    """True if the service forgets an open alert unless the alert is sent again regularly."""

    def __init__(self, settings: DestinationSettings) -> None:
        self.settings = settings
        try:
            self.url = httpx.URL(settings.url.read() if settings.url else self.default_url)
            usable = self.url.scheme in ("http", "https") and self.url.host and (self.url.port or 80) < 2**16
        except (httpx.InvalidURL, UnicodeError):
            usable = False
        if not usable:
            raise FleetlensError("url must be an http:// or https:// address")

    @abstractmethod
    def build_request(self, notification: Notification, text: AlertText, now: int) -> Request:
        """Return the body and any extra headers.

        Take prose from `text`. Names in `notification` come from spans, so `sanitise` them first.
        """

    def send(self, client: HttpClient, notification: Notification, text: AlertText, now: int) -> Reply:
        request = self.build_request(notification, text, now)
        headers = {"content-type": "application/json", **request.headers}
        timeout = self.settings.timeout.total_seconds()
        return client.request("POST", self.url, request.body, headers, timeout, now)
