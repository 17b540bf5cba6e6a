"""Whether traffic was steady enough for its stopping to mean something. Pure; times are in slots."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil

from fleetlens_analytics.incidents.traffic import SLOT
from fleetlens_core.clock import DAY, HOUR, MINUTE

SHORTEST_STOP = 15 * MINUTE // SLOT
"""Longer than a rollout."""

_HOUR = HOUR // SLOT
_DAY = DAY // SLOT
_LONGEST_GAP = _HOUR  # traffic with longer pauses is bursty
_GAP_FACTOR = 4  # a stop is this many times the longest recent pause
_FEWEST_MISSING = 10  # by chance, none arrives where ten are expected once in 22,000 times
_DRIFT = 2 * _HOUR  # how far the end of a working day or a batch moves from one day to the next
_FEWEST_DAYS = 2
# From noon on Friday to noon on Saturday, UTC, it is Friday's midnight somewhere. Slot 0 was a Thursday.
_WEEKS_END = range(_DAY + 12 * _HOUR, 2 * _DAY + 12 * _HOUR)


def telling_stop(history: Mapping[int, int], last: int, steady_for: int) -> int | None:
    """How many empty slots after `last` make an incident, or None if no number of them does."""
    slots = sorted({*history, last})
    earlier = [last - days * _DAY for days in range(1, 8) if last - days * _DAY > slots[0]]
    paused = [_longest_gap(slots, then - _HOUR, then + _DRIFT) > _LONGEST_GAP for then in earlier]
    same_weekday = len(paused) == 7 and paused[-1]
    if same_weekday or (paused and 2 * sum(paused) >= len(paused)):
        return None
    # Where earlier days were busy at this time, an hour is enough: daytime traffic is watched too.
    lead = min(steady_for, _HOUR) if len(earlier) >= _FEWEST_DAYS else steady_for
    gap = _longest_gap(slots, last - lead, last)
    if slots[0] > last - lead or gap > min(_LONGEST_GAP, lead // 2):
        return None
    usual = (then for then, quiet in zip(earlier, paused, strict=True) if not quiet)
    gap = max([gap, *(_longest_gap(slots, then - _HOUR, then + _DRIFT) for then in usual)])
    span = _HOUR + gap
    rate = max(1, sum(count for slot, count in history.items() if slot > last - span)) / span
    return max(SHORTEST_STOP, _GAP_FACTOR * gap, ceil(_FEWEST_MISSING / rate))


def may_be_first_weekend(history: Mapping[int, int], last: int) -> bool:
    """With no earlier week to go by, a weekday fleet's rest looks just like an outage."""
    return last % (7 * _DAY) in _WEEKS_END and min(history, default=last) >= last - 7 * _DAY


def is_burst(history: Mapping[int, int], last: int) -> bool:
    """Whether the hour before the end had traffic for no longer than a pause may last."""
    return sum(slot > last - _HOUR for slot in history) <= SHORTEST_STOP


def _longest_gap(slots: Sequence[int], start: int, end: int) -> int:
    """The longest stretch of empty slots that reaches into the range."""
    return max((b - a - 1 for a, b in pairwise(slots) if b > start and a < end), default=0)
