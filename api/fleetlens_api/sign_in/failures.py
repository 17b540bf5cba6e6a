"""Limits how often a client may fail to sign in."""

import ipaddress
from collections import OrderedDict
from collections.abc import Hashable

from starlette.requests import Request

from fleetlens_core.clock import MINUTE, SECOND, Clock

FAILURES_PER_MINUTE = 10
MAX_CLIENTS = 10_000


class Failures:
    """Counts each client's failures in this process, for a minute. Use it only from the event loop.

    An attempt is counted before it is tried, so that many at once cannot pass the limit, and is taken back
    if it succeeds. Beyond `MAX_CLIENTS`, the oldest count is forgotten: a full table blocks nobody.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._counts: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        """For each client: when its minute ends, and its failures."""

    def count(self, client: Hashable) -> int:
        """Count an attempt and return 0, or return the seconds to wait if the client is at its limit."""
        now = self._clock.now()
        ends_at, failures = self._counts.get(client, (now, 0))
        if ends_at <= now:
            self._counts.pop(client, None)
            ends_at, failures = now + MINUTE, 0
        if failures >= FAILURES_PER_MINUTE:
            return -((now - ends_at) // SECOND)
        self._counts[client] = ends_at, failures + 1
        if len(self._counts) > MAX_CLIENTS:
            self._counts.popitem(last=False)
        return 0

    def take_back(self, client: Hashable) -> None:
        if client in self._counts:
            ends_at, failures = self._counts[client]
            self._counts[client] = ends_at, max(failures - 1, 0)


def address_of(request: Request) -> str:
    """Return the client's IP address. For IPv6 it is the /64, since one machine can use all of that."""
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
    except ValueError:
        return ""
    if isinstance(address, ipaddress.IPv6Address):
        return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
    return str(address)
