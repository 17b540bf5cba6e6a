"""The forwarder."""

from urllib.parse import urlsplit

from fleetlens_analytics.sampling.forwarding.outlet import Outlet
from fleetlens_core.errors import FleetlensError
from fleetlens_core.jobs import JobFactory
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings
from fleetlens_core.settings.forwarding import ForwardingDestination
from fleetlens_core.store import Store


class Forwarder:
    """Destinations take turns, and each has its own place, so one that is down holds back no other."""

    name = "forwarder"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store) -> None:
        for destination in settings.forwarding.destinations:
            if _is_own_receiver(destination, settings):
                raise FleetlensError(
                    f"The forwarding destination {destination.name!r} is this process's own OTLP port."
                    " Point it at the Collector or back end that should receive the kept traces."
                )
        self._outlets = [Outlet(destination, store) for destination in settings.forwarding.destinations]

    def tick(self) -> bool:
        waiting = [outlet.step() for outlet in self._outlets]
        return any(waiting)


def _is_own_receiver(destination: ForwardingDestination, settings: Settings) -> bool:
    url = urlsplit(destination.endpoint)
    own_hosts = {settings.host}
    if settings.host in ("127.0.0.1", "localhost", "0.0.0.0", "::"):
        own_hosts |= {"127.0.0.1", "localhost"}
    own_ports = settings.otlp_grpc_port, settings.otlp_http_port
    return Role.COLLECTOR in settings.roles and url.hostname in own_hosts and url.port in own_ports


JOBS: list[JobFactory] = [Forwarder]
