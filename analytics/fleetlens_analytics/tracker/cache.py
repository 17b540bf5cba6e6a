"""The traces held in memory."""

from collections import OrderedDict
from dataclasses import dataclass

from fleetlens_analytics.tracker.trace import Trace
from fleetlens_core.clock import SECOND

# A revision costs tens of microseconds a step. Resting this long for each holds one huge trace to
# a fraction of the tracker's time, and delays no trace of under 5,000 steps beyond the next tick.
_REST_PER_STEP = SECOND // 5000


@dataclass(slots=True)
class _Entry:
    trace: Trace
    size: int
    rests_until: int


class Cache:
    """Written traces, of which the quietest are forgotten first, and changed ones that are resting."""

    def __init__(self, most_steps: int) -> None:
        self._most_steps = most_steps
        self._written: OrderedDict[str, _Entry] = OrderedDict()
        self._steps = 0
        self._resting: dict[str, tuple[_Entry, int]] = {}

    def get(self, trace_id: str) -> Trace | None:
        entry = self._resting[trace_id][0] if trace_id in self._resting else self._written.get(trace_id)
        return entry.trace if entry else None

    def put(self, trace: Trace, now: int) -> None:
        """Hold a trace whose changes have all been written."""
        self.forget(trace.id)
        size = trace.size
        rest = size * _REST_PER_STEP
        self._written[trace.id] = _Entry(trace, size, now + rest if rest > SECOND else 0)
        self._steps += size
        while self._steps > self._most_steps:
            self.forget(next(iter(self._written)))

    def forget(self, trace_id: str) -> None:
        self._resting.pop(trace_id, None)
        if entry := self._written.pop(trace_id, None):
            self._steps -= entry.size

    def postpone(self, trace_id: str, now: int, changed_at: int) -> bool:
        """Whether a changed trace must rest before its next revision. If so it is held until `put`."""
        if trace_id in self._resting:
            return self._resting[trace_id][0].rests_until > now
        entry = self._written.get(trace_id)
        if entry is None or entry.rests_until <= now:
            return False
        self.forget(trace_id)
        self._resting[trace_id] = entry, changed_at
        return True

    def rested(self, now: int) -> list[str]:
        return [trace_id for trace_id, (entry, _) in self._resting.items() if entry.rests_until <= now]

    def oldest_unwritten_change(self) -> int | None:
        return min((changed_at for _, changed_at in self._resting.values()), default=None)
