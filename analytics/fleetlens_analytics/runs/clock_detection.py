"""Finds the senders whose clocks are wrong, without mistaking a backfill of old spans for a wrong clock.

In both cases, the spans' times are far from their arrival times. A live sender's times advance as fast as
ours, so the offset stays steady. In a backfill the times advance faster, are scattered, or stand still.

Spans often do not name their host, so clocks are told apart by their offsets. A service may have several.
The arrival time is when a collector received a span, so delays in the spool or the tracker do not matter.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from fleetlens_analytics.runs.clock_offsets import (
    TOLERANCE,
    Arrival,
    matching,
    whole_milliseconds,
    wrong_clocks,
)
from fleetlens_core.clock import DAY, HOUR, MINUTE, SECOND
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.queries.learned import learn, refresh_learned
from fleetlens_core.settings.analytics import AnalyticsSettings
from fleetlens_core.store import Store

_TOPIC = "clock_offsets"

# Long enough for several exports from an SDK, and shorter than the 30 s after which a run closes by default.
_MIN_OBSERVATION = 20 * SECOND
_MIN_ARRIVALS = 3
# A steady offset changes by at most this share of the time observed, such as 12 s in a minute. So a replay at
# over 1.2 times its original speed counts as a backfill.
_MAX_DRIFT = 0.2
_DELAYED_SHARE = 0.2  # this share of a clock's arrivals may be delayed by retries, and is ignored
_STEADY_SHARE = 0.6  # this share of arrivals must be steady, because a few scattered ones agree by chance
_CLOCKS_APART = 2 * TOLERANCE
_MAX_CLOCKS = 8  # per service. More offsets than this at the same time suggest a backfill.
# The short windows leave out a backfill that has ended. The long windows are for senders with few runs.
_WINDOWS = (MINUTE, 5 * MINUTE, HOUR, DAY)
_REMEMBERED_FOR = 2 * DAY  # longer than the gap between two runs of a nightly job
_SAVE_EVERY = HOUR

_MAX_SERVICES = 2000
_MAX_ARRIVALS = 256  # per service
_MAX_WAITING = 20_000


@dataclass
class _Service:
    offsets: dict[int, int] = field(default_factory=dict)
    """Each steady offset, and roughly when it was last seen."""
    arrivals: deque[Arrival] = field(default_factory=lambda: deque(maxlen=_MAX_ARRIVALS))
    """The recent arrivals that no steady offset explains."""


class ClockDetector:
    """Sees every new step. Saves steady offsets in `learned`, for restarts and for the other replicas."""

    def __init__(self, settings: AnalyticsSettings, store: Store, learned: Learned) -> None:
        self._enabled = settings.correct_clocks
        self._store = store
        self._learned = learned
        self._services: dict[str, _Service] = {}
        self._waiting: dict[tuple[str, str], int] = {}
        """The unexplained offsets of recent traces, by trace id and service."""

    def observe(self, steps: Sequence[Step]) -> list[str]:
        """Learn from new steps. Return the earlier traces to revise because their offset is now known."""
        by_service: dict[str, list[tuple[str, Arrival]]] = {}
        for sender, arrival in wrong_clocks(steps).items() if self._enabled else ():
            by_service.setdefault(sender.service, []).append((sender.trace_id, arrival))
        if not by_service:
            return []
        refresh_learned(self._store, self._learned)
        changed = {name for name, arrivals in by_service.items() if self._add_arrivals(name, arrivals)}
        learn(self._store, _TOPIC, {name: list(self._services[name].offsets.items()) for name in changed})
        explained = [
            key
            for key, offset in (self._waiting.items() if changed else ())
            if key[1] in changed and matching(offset, self._services[key[1]].offsets) is not None
        ]
        for key in explained:
            del self._waiting[key]
        for name in list(self._services)[:-_MAX_SERVICES]:
            del self._services[name]
        for key in list(self._waiting)[:-_MAX_WAITING]:
            del self._waiting[key]
        return [trace_id for trace_id, _ in explained]

    def offsets_of(self, steps: Sequence[Step], earlier: Mapping[str, int]) -> dict[str, int]:
        """Return the offsets to apply to one trace, by service. `earlier` are those in its last summary."""
        offsets: dict[str, int] = {}
        senders = wrong_clocks(steps) if self._enabled else {}
        for sender, (seen, _) in sorted(senders.items(), key=lambda each: each[0].implausible):
            steady = self._services[sender.service].offsets if sender.service in self._services else {}
            # Services on one host share an offset, which keeps their spans in order.
            choices = (matching(seen, known) for known in (offsets.values(), earlier.values(), steady))
            offset = next((each for each in choices if each is not None), None)
            if offset is None and sender.implausible:  # it cannot be a backfill, so there is no need to wait
                offset = whole_milliseconds(seen)
            if offset is not None:
                offsets.setdefault(sender.service, offset)
        return offsets

    def _add_arrivals(self, name: str, arrivals: list[tuple[str, Arrival]]) -> bool:
        """Add a service's arrivals. Return True if its steady offsets changed."""
        service = self._services[name] = self._services.pop(name, _Service())
        before, now = dict(service.offsets), max(arrival.received_at for _, arrival in arrivals)
        for offset, seen_at in self._learned.get(_TOPIC, name, list[tuple[int, int]]) or ():
            same = matching(offset, service.offsets) or offset
            service.offsets[same] = max(service.offsets.get(same, 0), seen_at)
        latest = sorted(service.offsets.items(), key=lambda each: each[1])[-_MAX_CLOCKS:]
        service.offsets = {offset: at for offset, at in latest if now - at < _REMEMBERED_FOR}

        # Keep one arrival for each second and clock, so that a busy service does not fill the memory.
        unexplained: dict[tuple[int, int], Arrival] = {}
        for trace_id, arrival in arrivals:
            if (known := matching(arrival.offset, service.offsets)) is None:
                self._waiting[trace_id, name] = arrival.offset
                slot = arrival.received_at // SECOND, arrival.offset // TOLERANCE
                unexplained[slot] = max(unexplained.get(slot, arrival), arrival)
            elif now - service.offsets[known] > _SAVE_EVERY:
                service.offsets[known] = now
        service.arrivals.extend(unexplained[slot] for slot in sorted(unexplained))
        for window in _WINDOWS if unexplained else ():
            for offset in _steady([each for each in service.arrivals if now - each.received_at <= window]):
                if matching(offset, service.offsets) is None:
                    service.offsets[offset] = now
        return service.offsets != before


def _steady(arrivals: list[Arrival]) -> list[int]:
    """Return the offsets that stayed the same while these arrivals came in."""
    arrivals = sorted(arrivals)
    # Arrivals sort by offset. Split them into one group for each possible clock, wherever the offset jumps.
    jumps = [at for at, (a, b) in enumerate(pairwise(arrivals), 1) if b.offset - a.offset > _CLOCKS_APART]
    if not arrivals or len(jumps) >= _MAX_CLOCKS:
        return []
    groups = [arrivals[first:end] for first, end in pairwise([0, *jumps, len(arrivals)])]
    # Ignore a group whose highest offset is at most 4 minutes behind, because a correct clock can cause it.
    # Suppose that a sender exports its spans every 10 minutes. Their offsets are from -10 to 0 minutes. Those
    # within `TOLERANCE` of 0 never get here, which leaves a group from -10 to about -2 minutes.
    groups = [group for group in groups if not -_CLOCKS_APART <= group[-1].offset < 0]
    steady = [group for group in groups if _is_steady(group)]
    if sum(map(len, steady)) < _STEADY_SHARE * sum(map(len, groups)):
        return []
    return [whole_milliseconds(group[-1].offset) for group in steady]


def _is_steady(group: list[Arrival]) -> bool:
    """Return True if the offsets stayed close together for long enough. `group` is sorted by offset."""
    undelayed = group[int(len(group) * _DELAYED_SHARE) :]
    seconds = {each.received_at // SECOND for each in undelayed}
    observed = (max(seconds) - min(seconds)) * SECOND
    spread = undelayed[-1].offset - undelayed[0].offset
    return (
        len(seconds) >= _MIN_ARRIVALS
        and observed >= _MIN_OBSERVATION
        and spread <= min(_MAX_DRIFT * observed, TOLERANCE)
    )
