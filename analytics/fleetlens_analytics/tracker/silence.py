"""When a trace has been silent for long enough to close. Time spent in a queue is not silence."""

from collections.abc import Callable

from fleetlens_core.clock import MINUTE, Clock, nanoseconds
from fleetlens_core.settings.sampling import SamplingSettings

_GRACE = MINUTE
"""After a start or an outage, the time that collectors get to deliver before silence means anything."""


class Silence:
    def __init__(self, settings: SamplingSettings, clock: Clock) -> None:
        self._settle = nanoseconds(settings.settle)
        self._idle_timeout = nanoseconds(settings.idle_timeout)
        self._clock = clock
        self._listening_since = clock.now()
        self.spool_age: Callable[[], int] = int
        """How long the oldest request has waited in this process's spool, if it has one."""
        self.heard_until = 0
        """All that is known to have been received before this has been absorbed."""

    def interrupt(self) -> None:
        self._listening_since = self._clock.now()

    def deadline(self, last_seen: int, whole: bool) -> int:
        if whole:
            return last_seen + self._settle
        return max(last_seen + self._idle_timeout, self._listening_since + min(_GRACE, self._idle_timeout))

    def is_quiet(self, last_seen: int, whole: bool) -> bool:
        return self.deadline(last_seen, whole) <= self.heard_until
