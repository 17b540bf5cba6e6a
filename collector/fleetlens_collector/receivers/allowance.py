"""Limits how fast one token can fill the spool."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter

from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_core.clock import SECOND, Clock

_BURST_SECONDS = 10  # twice the interval at which the SDKs send a batch

_OVER_RATE = Counter(
    "fleetlens_otlp_over_rate", "Requests refused because of their token's bytes_per_second.", ["token"]
)


class Allowance:
    """A token bucket that may go into debt, so that a request larger than the bucket is still accepted.

    It is used only on the receivers' event loop.
    """

    def __init__(self, token_name: str, bytes_per_second: int, clock: Clock) -> None:
        self._name, self._rate, self._clock = token_name, bytes_per_second, clock
        self._bytes: float = _BURST_SECONDS * bytes_per_second
        self._counted_at = clock.now()
        self._refusals = _OVER_RATE.labels(token_name)

    def check(self) -> None:
        now = self._clock.now()
        earned = self._rate * max(now - self._counted_at, 0) / SECOND
        self._bytes, self._counted_at = min(self._bytes + earned, _BURST_SECONDS * self._rate), now
        if self._bytes <= 0:
            self._refusals.inc()
            # Not 429: some SDKs retry only a 5xx.
            message = f"The token {self._name!r} is over its bytes_per_second, which is {self._rate:,}."
            raise RefusalError(Reason.UNAVAILABLE, message)

    @contextmanager
    def spending(self, size: int) -> Iterator[None]:
        """Spend before the write, so that concurrent requests see it. A write that fails costs nothing."""
        self.check()
        self._bytes -= size
        try:
            yield
        except Exception:
            self._bytes += size
            raise
