"""Decides when a trace closes: when no new span has arrived for long enough."""

import heapq

from fleetlens_core.clock import MINUTE, Clock, nanoseconds
from fleetlens_core.settings.sampling import SamplingSettings

# After a start or an outage, collectors get this long to deliver spans before an unfinished trace closes.
_GRACE_PERIOD = MINUTE


class IdleTimer:
    """Works out closing deadlines. Time that spans spend in the spool or the feed is not idle time."""

    def __init__(self, settings: SamplingSettings, clock: Clock) -> None:
        self._settle = nanoseconds(settings.settle)
        self._idle_timeout = nanoseconds(settings.idle_timeout)
        self._clock = clock
        self._running_since = clock.now()
        self.read_until = 0
        """The tracker has read every span that is known to have been received before this time."""

    def restart_grace_period(self) -> None:
        self._running_since = self._clock.now()

    def deadline(self, last_seen: int, whole: bool) -> int:
        """Return when a trace closes. A `whole` trace has its root and no orphans, and closes sooner."""
        if whole:
            return last_seen + self._settle
        return max(
            last_seen + self._idle_timeout, self._running_since + min(_GRACE_PERIOD, self._idle_timeout)
        )

    def has_expired(self, last_seen: int, whole: bool) -> bool:
        return self.deadline(last_seen, whole) <= self.read_until


class Deadlines:
    """The open traces' closing deadlines, in a heap.

    Most changes postpone a deadline. They leave the heap alone, and `due` corrects the entry when it pops it.
    """

    def __init__(self) -> None:
        self._deadlines: dict[str, int] = {}
        self._heap: list[tuple[int, str]] = []

    def __len__(self) -> int:
        return len(self._deadlines)

    def set(self, trace_id: str, deadline: int) -> None:
        earlier = self._deadlines.get(trace_id)
        self._deadlines[trace_id] = deadline
        if earlier is None or deadline < earlier:
            heapq.heappush(self._heap, (deadline, trace_id))
        if len(self._heap) > 2 * len(self._deadlines) + 1000:  # drop the stale entries
            self._heap = sorted((at, each) for each, at in self._deadlines.items())

    def discard(self, trace_id: str) -> None:
        self._deadlines.pop(trace_id, None)

    def due(self, now: int, limit: int) -> list[str]:
        """Return the traces whose deadline has passed. They stay due until `set` or `discard` is called."""
        due: dict[str, int] = {}
        while self._heap and self._heap[0][0] <= now and len(due) < limit:
            _, trace_id = heapq.heappop(self._heap)
            deadline = self._deadlines.get(trace_id)
            if deadline is not None and deadline <= now:
                due[trace_id] = deadline
            elif deadline is not None:
                heapq.heappush(self._heap, (deadline, trace_id))
        for trace_id, deadline in due.items():
            heapq.heappush(self._heap, (deadline, trace_id))
        return list(due)
