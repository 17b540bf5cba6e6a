"""Request bodies in memory, and the limit on their total size (`limits.in_flight_bytes`).

A body is *in flight* from its first byte until the request is answered.
"""

import io
import time
from collections.abc import Callable

from fleetlens_collector.otlp.errors import TooLargeError
from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_collector.receivers.senders import Sender
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings

# Equal to the retry delay that senders are given, so a refused sender finds room at its next attempt.
SLOW_AFTER_SECONDS = 1


class InFlightBytes:
    """Counts the bytes that have arrived. A size that a sender has only declared takes no room.

    A slow upload is interrupted only when another request needs its room.
    """

    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self.arriving: set[Upload] = set()
        self._total = 0

    def resize(self, upload: "Upload", size: int) -> None:
        """Count `size` bytes for the upload, or raise `RefusalError` if there is no room."""
        if (missing := self._total + size - upload.size - self.limits.in_flight_bytes) > 0:
            self._make_room(missing, upload, max(size, upload.declared_size))
        self._total += size - upload.size

    def _make_room(self, missing: int, upload: "Upload", wanted_size: int) -> None:
        # A stalled upload may be interrupted for any request. An upload that is still growing may be
        # interrupted only for a smaller request, so large uploads cannot keep interrupting each other.
        now = time.monotonic()
        slow = [
            other
            for other in self.arriving
            if other is not upload
            and now - (other.began_at if other.size > wanted_size else other.grew_at) >= SLOW_AFTER_SECONDS
        ]
        if sum(other.size for other in slow) < missing:
            raise RefusalError(Reason.UNAVAILABLE, "Too many bytes are in flight (limits.in_flight_bytes).")
        for other in sorted(slow, key=lambda other: other.size * (now - other.grew_at), reverse=True):
            missing -= other.size
            other.interrupt("The body was slow, and other requests needed its room (limits.in_flight_bytes).")
            if missing <= 0:
                return


class Upload:
    """The body of one request as it arrives. Always call `release`, to free its bytes in flight."""

    def __init__(self, in_flight: InFlightBytes, signal: Signal, sender: Sender) -> None:
        self.signal = signal
        self.sender = sender
        self.size = 0
        self.declared_size = 0
        self.began_at = self.grew_at = time.monotonic()
        self.on_interrupt: Callable[[RefusalError], None] = lambda _: None
        self._in_flight = in_flight
        self._body = io.BytesIO()  # `getvalue` returns its bytes without copying them
        self._interruption: str | None = None

    def declare_size(self, size: int) -> None:
        """Record the size that the sender announced. A body over the limit is refused before it arrives."""
        if size > self._in_flight.limits.request_bytes:
            raise TooLargeError(self._in_flight.limits.request_bytes)
        self.declared_size = size

    def add(self, chunk: bytes) -> None:
        self._check_not_interrupted()
        if self.size + len(chunk) > self._in_flight.limits.request_bytes:
            raise TooLargeError(self._in_flight.limits.request_bytes)
        if chunk:
            self.resize(self.size + len(chunk))
            self._body.write(chunk)
            self.grew_at = time.monotonic()
            self._in_flight.arriving.add(self)

    def complete(self) -> None:
        """Mark the body as fully received. From now on the upload cannot be interrupted."""
        self._check_not_interrupted()
        self._in_flight.arriving.discard(self)

    def take_body(self) -> bytes:
        body, self._body = self._body, io.BytesIO()
        return body.getvalue()

    def resize(self, size: int) -> None:
        self._in_flight.resize(self, size)
        self.size = size

    def interrupt(self, message: str) -> None:
        """Drop the bytes received so far, and tell the sender to retry."""
        if self._interruption is None:
            self._interruption = message
            self.release()
            self.on_interrupt(RefusalError(Reason.UNAVAILABLE, message))

    def expire(self) -> None:
        seconds = self._in_flight.limits.body_timeout.total_seconds()
        self.interrupt(f"The body did not arrive within {seconds:g} s (limits.body_timeout).")

    def release(self) -> None:
        self._in_flight.arriving.discard(self)
        self._body = io.BytesIO()
        self.resize(0)

    def _check_not_interrupted(self) -> None:
        if self._interruption is not None:
            raise RefusalError(Reason.UNAVAILABLE, self._interruption)
