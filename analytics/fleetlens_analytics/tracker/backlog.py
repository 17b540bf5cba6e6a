"""The traces that have changed since they were written, and whose turn it is.

A revision costs time for every step of its trace, so revising at each change would cost the square of
a run's length. Traces that are closing or show a sign of trouble go at once. The others share an
allowance, oldest change first, which only a busy fleet uses up.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

from fleetlens_analytics.tracker.trace import Trace
from fleetlens_core.clock import MINUTE, SECOND

LONGEST_WAIT = 2 * MINUTE
"""A restart reads again all that arrived since the oldest unwritten change."""

_MOST_STEPS = 100_000  # in one tick
_WRITE_STEPS = 10  # writing a summary, with the other jobs' reading of it, costs as much as this many steps
_SAVED_UP = 10 * SECOND
# Resting this long for each step holds one huge trace to a fraction of the tracker's time, and delays
# no trace of under 5,000 steps beyond the next tick.
_REST_PER_STEP = SECOND // 5000
# Overdue traces go in groups, as one query brings back the released steps of them all.
_OVERDUE_TOGETHER = 20 * SECOND


class Backlog:
    def __init__(self, steps_per_second: int) -> None:
        self._steps_per_second = steps_per_second
        self._allowance = 0.0
        self._allowed_at = 0
        self._changed: OrderedDict[str, tuple[Trace, int]] = OrderedDict()
        self._pressing: dict[str, Trace] = {}
        self.more = False
        """Whether the last `take` left traces that should not wait."""

    def __len__(self) -> int:
        return len(self._changed)

    def __contains__(self, trace_id: object) -> bool:
        return trace_id in self._changed

    @property
    def oldest_change(self) -> int | None:
        # A slow insert can be seen after a later one, but by less than a feed looks back.
        return next((at for _, at in self._changed.values()), None)

    def add(self, trace: Trace, changed_at: int) -> None:
        if trace.id not in self._changed:
            self._changed[trace.id] = trace, changed_at

    def press(self, trace: Trace) -> None:
        """For a trace that has been added."""
        self._pressing[trace.id] = trace

    def take(self, now: int, *, hurry: bool) -> list[Trace]:
        """The traces to revise now. They stay until they are `done`. With `hurry` there is no allowance."""
        elapsed, self._allowed_at = max(0, now - self._allowed_at), now
        most = self._steps_per_second * max(elapsed, _SAVED_UP) / SECOND
        self._allowance = min(self._allowance + self._steps_per_second * elapsed / SECOND, most, _MOST_STEPS)
        taken: dict[str, Trace] = {}
        steps, self.more = 0, False
        for trace in chain(self._pressing.values(), self._routine(now, hurry)):
            if trace.id in taken or (trace.rests_until > now and not hurry):
                continue
            if steps >= _MOST_STEPS:
                self.more = True
                break
            taken[trace.id] = trace
            steps += trace.size + _WRITE_STEPS
        return list(taken.values())

    def done(self, traces: Iterable[Trace], now: int) -> None:
        for trace in traces:
            del self._changed[trace.id]
            self._pressing.pop(trace.id, None)
            rest = trace.size * _REST_PER_STEP
            trace.rests_until = now + rest if rest > SECOND else 0

    def _routine(self, now: int, hurry: bool) -> Iterator[Trace]:
        overdue = (now - LONGEST_WAIT) // _OVERDUE_TOGETHER * _OVERDUE_TOGETHER + _OVERDUE_TOGETHER
        for trace, changed_at in self._changed.values():
            if hurry or changed_at < overdue:
                yield trace
            elif self._allowance <= 0:
                return
            elif not (trace.released or trace.id in self._pressing or trace.rests_until > now):
                self._allowance -= min(trace.size + _WRITE_STEPS, self._steps_per_second)
                yield trace
