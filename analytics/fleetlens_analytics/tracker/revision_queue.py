"""The queue of traces that have changed since their summary was last written.

A revision assembles a short run whole, and at least the tail of a long one. So a trace has priority, and is
revised at once, only when it may have something new to report. Mostly that is when it closes or a screen
fires; `job.py` has the other cases. Every revision draws on one budget of steps per second. The other traces
get what is left of it, oldest change first. Only a busy fleet uses it up.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from fleetlens_analytics.runs.tail import steps_in_tail
from fleetlens_analytics.tracker.cache import TrackedTrace
from fleetlens_core.clock import MINUTE, SECOND

LONGEST_WAIT = 2 * MINUTE
"""After this long, a trace is revised even if there is no budget. This bounds the work of a restart, which
reads again everything that arrived since the oldest unwritten change."""
COOLDOWN_PER_STEP = SECOND // 5000
"""After a revision, a trace waits this long for each step assembled, so that a huge one takes only a fraction
of the tracker's time. A wait of up to a second is skipped."""

_MAX_STEPS_PER_TICK = 100_000
_WRITE_COST = 10  # in steps: the cost of writing one summary, and of the other jobs reading it
_MAX_UNUSED_BUDGET = _MAX_DEBT = 10 * SECOND
# Overdue traces are revised in groups, because one query reloads the released steps of a whole group.
_OVERDUE_GROUP = 20 * SECOND


class RevisionQueue:
    def __init__(self, steps_per_second: int) -> None:
        self._steps_per_second = steps_per_second
        self._budget = self._left = 0.0
        self._refilled_at = 0
        self._changed: OrderedDict[str, tuple[TrackedTrace, int]] = OrderedDict()
        """Every queued trace, with the time of its oldest unwritten change."""
        self._priority: dict[str, TrackedTrace] = {}
        self.more_due = False
        """True if the last `take` left traces that are already due."""

    def __len__(self) -> int:
        return len(self._changed)

    def __contains__(self, trace_id: object) -> bool:
        return trace_id in self._changed

    @property
    def oldest_change(self) -> int | None:
        # The first entry is close enough. A slow insert can be seen late, but within the feed's look-back.
        return next((changed_at for _, changed_at in self._changed.values()), None)

    @property
    def is_busy(self) -> bool:
        """True if the last `take` used up the budget."""
        return self._left <= 0

    def add(self, trace: TrackedTrace, changed_at: int) -> None:
        if trace.id not in self._changed:
            self._changed[trace.id] = trace, changed_at

    def prioritize(self, trace: TrackedTrace) -> None:
        """Let a trace that is already in the queue go first, even if there is no budget."""
        self._priority[trace.id] = trace

    def take(self, now: int, *, flush: bool) -> list[TrackedTrace]:
        """Return the traces to revise now. They stay in the queue until `done` is called.

        With `flush`, the budget and the cooldowns are ignored.
        """
        self._refill_budget(now)
        taken: dict[str, TrackedTrace] = {}
        steps, self._left, self.more_due = 0, self._budget, False
        for trace in chain(self._priority.values(), self._routine(now, flush)):
            if trace.id in taken or (trace.cooldown_until > now and not flush):
                continue
            if steps >= _MAX_STEPS_PER_TICK:
                self.more_due = True
                break
            taken[trace.id] = trace
            steps += trace.size + _WRITE_COST  # the most that it can be, because a tail may not be enough
            self._left -= steps_in_tail(trace) + _WRITE_COST
        return list(taken.values())

    def done(self, trace: TrackedTrace, assembled_steps: int, now: int) -> None:
        del self._changed[trace.id]
        self._priority.pop(trace.id, None)
        cooldown = assembled_steps * COOLDOWN_PER_STEP
        trace.cooldown_until = now + cooldown if cooldown > SECOND else 0
        # A little debt makes a burst of closing runs count. Much would delay other runs long after it.
        most_debt = self._steps_per_second * _MAX_DEBT / SECOND
        self._budget = max(self._budget - assembled_steps - _WRITE_COST, -most_debt)

    def _refill_budget(self, now: int) -> None:
        elapsed, self._refilled_at = max(0, now - self._refilled_at), now
        cap = min(self._steps_per_second * max(elapsed, _MAX_UNUSED_BUDGET) / SECOND, _MAX_STEPS_PER_TICK)
        self._budget = min(self._budget + self._steps_per_second * elapsed / SECOND, cap)

    def _routine(self, now: int, flush: bool) -> Iterator[TrackedTrace]:
        """Yield the overdue traces, and then as many others as the budget pays for."""
        overdue = (now - LONGEST_WAIT) // _OVERDUE_GROUP * _OVERDUE_GROUP + _OVERDUE_GROUP
        for trace, changed_at in self._changed.values():
            if flush or changed_at < overdue:
                yield trace
            elif self._left <= 0:
                return
            elif not (trace.released_steps or trace.id in self._priority or trace.cooldown_until > now):
                yield trace
