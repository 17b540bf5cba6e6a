"""The shape of every destination: it turns a notification into one HTTP request."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import httpx
import msgspec

from fleetlens_analytics.alerts.wording import Wording
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.incident_notification import Notification
from fleetlens_core.settings.alerts import DestinationSettings


@dataclass(frozen=True)
class Request:
    body: bytes = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


def json_request(body: object) -> Request:
    return Request(msgspec.json.encode(body))


class Destination(ABC):
    """The constructor reads the secrets, and raises `FleetlensError` without quoting them."""

    default_url = ""
    final_statuses: frozenset[int] = frozenset({400, 413})
    """Replies that say this message will never be accepted. Others may be mended, so they are retried."""
    burst = 20
    """The most requests in a second."""
    keeps_alerts = False
    """Whether the receiver holds an alert open until it is resolved."""
    repeats = False
    """Whether the receiver forgets what it is not told again."""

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
    def request(self, notification: Notification, wording: Wording, now: int) -> Request: ...
