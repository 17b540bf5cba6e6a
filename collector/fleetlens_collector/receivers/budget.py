"""The bytes in flight: request bodies that are held in memory and not yet acknowledged."""

import io
import time
from collections.abc import Callable

from fleetlens_collector.otlp.errors import TooLargeError
from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_collector.receivers.senders import Sender
from fleetlens_collector.record import Signal
from fleetlens_core.settings.intake import LimitSettings

_SLOW_SECONDS = 1  # the same as the retry hint, so a refused sender finds room at its next attempt


class Budget:
    """Counts the bytes that have arrived, never those that are only promised.

    A slow upload is left alone until another request needs its room.
    """

    def __init__(self, limits: LimitSettings) -> None:
        self.limits = limits
        self.arriving: set[Upload] = set()
        self._held = 0

    def resize(self, upload: "Upload", size: int) -> None:
        if (missing := self._held + size - upload.size - self.limits.in_flight_bytes) > 0:
            self._make_room(missing, upload, max(size, upload.promised))
        self._held += size - upload.size

    def _make_room(self, missing: int, upload: "Upload", wanted: int) -> None:
        # A stalled upload gives way to any request. One that is still moving gives way only to a smaller
        # request, so large uploads cannot keep interrupting each other.
        now = time.monotonic()
        slow = [
            other
            for other in self.arriving
            if other is not upload
            and now - (other.began_at if other.size > wanted else other.grew_at) >= _SLOW_SECONDS
        ]
        if sum(other.size for other in slow) < missing:
            raise RefusalError(Reason.UNAVAILABLE, "Too much is in flight (limits.in_flight_bytes).")
        for other in sorted(slow, key=lambda other: other.size * (now - other.grew_at), reverse=True):
            missing -= other.size
            other.interrupt("The body was slow, and other requests needed its room (limits.in_flight_bytes).")
            if missing <= 0:
                return


class Upload:
    """A request's body as it arrives, and its share of the budget. It must be released."""

    def __init__(self, budget: Budget, signal: Signal, sender: Sender) -> None:
        self.signal = signal
        self.sender = sender
        self.size = 0
        self.promised = 0
        self.began_at = self.grew_at = time.monotonic()
        self.on_interrupt: Callable[[RefusalError], None] = lambda _: None
        self._budget = budget
        self._body = io.BytesIO()  # gives up its bytes without a copy
        self._interruption: str | None = None

    def promise(self, size: int) -> None:
        if size > self._budget.limits.request_bytes:
            raise TooLargeError(self._budget.limits.request_bytes)
        self.promised = size

    def add(self, chunk: bytes) -> None:
        self._check_not_interrupted()
        if self.size + len(chunk) > self._budget.limits.request_bytes:
            raise TooLargeError(self._budget.limits.request_bytes)
        if chunk:
            self.resize(self.size + len(chunk))
            self._body.write(chunk)
            self.grew_at = time.monotonic()
            self._budget.arriving.add(self)

    def complete(self) -> None:
        """The whole body has arrived, so it can no longer be interrupted."""
        self._check_not_interrupted()
        self._budget.arriving.discard(self)

    def take_body(self) -> bytes:
        body, self._body = self._body, io.BytesIO()
        return body.getvalue()

    def resize(self, size: int) -> None:
        self._budget.resize(self, size)
        self.size = size

    def interrupt(self, message: str) -> None:
        """Drop what has arrived, and have the sender told to retry."""
        if self._interruption is None:
            self._interruption = message
            self.release()
            self.on_interrupt(RefusalError(Reason.UNAVAILABLE, message))

    def expire(self) -> None:
        seconds = self._budget.limits.body_timeout.total_seconds()
        self.interrupt(f"The body did not arrive within {seconds:g} s (limits.body_timeout).")

    def release(self) -> None:
        self._budget.arriving.discard(self)
        self._body = io.BytesIO()
        self.resize(0)

    def _check_not_interrupted(self) -> None:
        if self._interruption is not None:
            raise RefusalError(Reason.UNAVAILABLE, self._interruption)
