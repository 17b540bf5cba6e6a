"""Pings an outside service while Fleetlens can send alerts. The service raises an alarm if pings stop."""

import logging
from collections.abc import Callable

import httpx
from prometheus_client import Counter

from fleetlens_analytics.alerts.http_client import HttpClient
from fleetlens_core.clock import Clock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.health import Stall
from fleetlens_core.settings.alerts import HealthSettings

_LOG = logging.getLogger(__name__)
_HEARTBEATS = Counter("fleetlens_heartbeats", "Heartbeats, by result: sent, failed or withheld.", ["result"])
_TIMEOUT_SECONDS = 10


class Heartbeat:
    """Reads the list of stalled jobs from memory, and writes nothing to the store.

    It skips the ping while any stall could stop alerts. The constructor checks the URL, so that a wrong URL
    stops Fleetlens from starting.
    """

    name = "heartbeat"

    def __init__(self, settings: HealthSettings, clock: Clock, stalls: Callable[[], list[Stall]]) -> None:
        self.interval = settings.heartbeat_every.total_seconds()
        self._clock = clock
        self._stalls = stalls
        self._client = HttpClient()
        self._failing = False
        self._just_started = True
        try:
            self._url = httpx.URL(settings.heartbeat_url.read() if settings.heartbeat_url else "")
        except FleetlensError as error:
            raise FleetlensError(f"health.heartbeat_url: {error}.") from None
        except (httpx.InvalidURL, UnicodeError):
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise FleetlensError("health.heartbeat_url must be an http:// or https:// address.")

    def tick(self) -> bool:
        if self._just_started:  # so that a process which crashes soon after every start never pings
            self._just_started = False
            return False
        if any(stall.stops_alerts for stall in self._stalls()):
            _HEARTBEATS.labels("withheld").inc()
            return False
        reply = self._client.request("GET", self._url, b"", {}, _TIMEOUT_SECONDS, self._clock.now())
        _HEARTBEATS.labels("failed" if reply.error else "sent").inc()
        if reply.error and not self._failing:
            _LOG.warning("Could not send the heartbeat, and will keep trying: %s", reply.error)
        self._failing = bool(reply.error)
        return False
