"""Detects that an agent's steady runs, or its scores, have stopped arriving.

Much traffic stops for normal reasons: a batch ends, or the working day does. So a stop is an incident only if
the traffic was steady before it, and did not pause at the same time on earlier days.

A history maps each five-minute slot that had traffic to its count.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import msgspec

from fleetlens_analytics.incidents.findings import IncomingFinding
from fleetlens_analytics.incidents.traffic import Series, Traffic
from fleetlens_core.clock import DAY, HOUR, MINUTE, nanoseconds, to_datetime
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, IncidentFinding, stable_id
from fleetlens_core.model.kinds import Kind
from fleetlens_core.queries import incident_findings, incidents
from fleetlens_core.queries.owners import owners_of_agents
from fleetlens_core.queries.traffic import SLOT
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store, in_chunks

_STOP_KINDS = (Kind.NO_TRAFFIC, Kind.NO_SCORES)
_MAX_STOP_INCIDENTS = 2000
_SERIES_PER_QUERY = 100
# One call to `detect` reads about this much history: 50 busy series, or any number that had a single run.
_MAX_SLOTS_READ = 100_000

_GAP_FACTOR = 4  # a stop must last this many times as long as the longest normal pause
_MIN_MISSING_RUNS = 10  # where ten runs are expected, the chance that none arrives is 1 in 22,000
_MIN_EARLIER_DAYS = 2

# These lengths are in slots.
_HOUR_SLOTS = HOUR // SLOT
_DAY_SLOTS = DAY // SLOT
_MIN_STOP = 15 * MINUTE // SLOT  # longer than the pause during a deployment
_MAX_STEADY_GAP = _HOUR_SLOTS  # traffic with longer pauses is not steady
_DAILY_VARIATION = 2 * _HOUR_SLOTS  # how much later a working day or a batch may end on another day
_STOPPED_TOGETHER = 2  # agents whose last runs are this close probably stopped for the same reason
# From noon on Friday to noon on Saturday UTC, Friday ends in some time zone. Slot 0 was on a Thursday.
_START_OF_WEEKEND = range(_DAY_SLOTS + 12 * _HOUR_SLOTS, 2 * _DAY_SLOTS + 12 * _HOUR_SLOTS)


class _Pattern(NamedTuple):
    """What a series' history up to `last_slot` says about a stop after that slot."""

    last_slot: int
    threshold: int | None
    """See `stop_threshold`."""
    burst: bool
    may_be_weekend: bool


class TrafficStops:
    """Call `detect`, store the findings that it returns, then pass them to `commit`.

    A stop is measured only over time during which this process was counting traffic. So Fleetlens's own
    downtime is not taken for a stop, and neither is the jump of the clock at the end of a replay.
    """

    def __init__(self, settings: AlertSettings, store: Store, traffic: Traffic) -> None:
        self._steady_slots = nanoseconds(settings.steady_for) // SLOT
        self._store = store
        self._traffic = traffic
        self._patterns: dict[Series, _Pattern] = {}
        self._counting_since = self._last_call_at = 0

    def detect(self, now: int) -> list[IncomingFinding]:
        """Return a resolved finding for each series that has resumed, and a finding for each new stop."""
        if now - self._last_call_at > SLOT or self._traffic.behind:
            self._counting_since = now
        self._last_call_at = now
        last_slot = self._traffic.last_slot
        self._patterns = {
            series: each for series, each in self._patterns.items() if each.last_slot == last_slot.get(series)
        }
        resumed = [
            _as_incoming(msgspec.structs.replace(row, status=FindingStatus.RESOLVED, seen_at=now, version=2))
            for series, row in self._stopped.items()
            if last_slot.get(series, 0) * SLOT >= row.onset
        ]
        return [*resumed, *self._findings_for(self._newly_stopped(now), now)]

    def commit(self, findings: list[IncomingFinding]) -> None:
        for row in (finding.row for finding in findings):
            if row.status is FindingStatus.ACTIVE:
                self._stopped[_series_of_row(row)] = row
            elif self._stopped[_series_of_row(row)].finding_id == row.finding_id:
                del self._stopped[_series_of_row(row)]

    def preload(self, wanted: Iterable[Incident]) -> None:
        """Read in bulk the histories that `traffic_is_missing` and `was_a_burst` would read one by one."""
        needed = {series for each in wanted for series in self._series_of(each, with_score=True)}
        for chunk in in_chunks(filter(self._needs_loading, needed), _SERIES_PER_QUERY):
            self._load_patterns(chunk)

    def traffic_is_missing(self, incident: Incident, now: int) -> bool:
        """Return True if the steady runs or scores that would show the problem have stopped, even briefly."""
        if incident.kind in _STOP_KINDS:
            return False
        return any(
            series in self._stopped
            or (now // SLOT - last > 1 and self._pattern(series).threshold is not None)
            for series, last in self._series_of(incident, with_score=True).items()
        )

    def was_a_burst(self, incident: Incident) -> bool:
        """Return True if the latest runs of the incident's agents all arrived within a short time."""
        own = self._series_of(incident, with_score=False)
        return bool(own) and all(self._pattern(series).burst for series in own)

    @cached_property
    def _stopped(self) -> dict[Series, IncidentFinding]:
        """The active finding of each series that is stopped. It is read once, and `commit` updates it."""
        incident_ids = incidents.active_ids(self._store, _STOP_KINDS, _MAX_STOP_INCIDENTS)
        return {_series_of_row(row): row for row in incident_findings.active(self._store, incident_ids)}

    def _series_of(self, incident: Incident, *, with_score: bool) -> dict[Series, int]:
        """Return the last slot of the incident's series of runs, and optionally of the score it is about."""
        scores = ("", incident.metric.removeprefix("score:")) if with_score else ("",)
        return {
            series: self._traffic.last_slot[series]
            for agent in (incident.agent, *incident.agents)
            for series in self._traffic.series_of(agent)
            if series.score in scores and incident.environment in ("", series.environment)
        }

    def _newly_stopped(self, now: int) -> list[Series]:
        last_slot = self._traffic.last_slot
        empty_slots = {}
        for series, last in last_slot.items():
            # A score counts as missing only for as long as the agent's runs keep arriving.
            until = last_slot.get(series._replace(score=""), 0) if series.score else now // SLOT
            empty = until - max(last, self._counting_since // SLOT) - 1
            if empty >= _MIN_STOP and series not in self._stopped and now - last * SLOT <= DAY:
                empty_slots[series] = empty
        slots_read = 0
        for chunk in in_chunks(filter(self._needs_loading, empty_slots), _SERIES_PER_QUERY):
            slots_read += self._load_patterns(chunk)
            if slots_read >= _MAX_SLOTS_READ:
                break
        return [
            series
            for series, empty in empty_slots.items()
            if series in self._patterns
            and (threshold := self._patterns[series].threshold) is not None
            and empty >= threshold
        ]

    def _findings_for(self, stopped: list[Series], now: int) -> list[IncomingFinding]:
        """If all the agents of an environment have stopped, the cause is shared, so they get one incident."""
        last_slot = self._traffic.last_slot
        by_environment: dict[str, list[int]] = defaultdict(list)
        for series, last in last_slot.items():
            if not series.score and now - last * SLOT <= DAY:
                by_environment[series.environment].append(last)
        since = min((last_slot[series] for series in stopped), default=0) * SLOT - HOUR
        owners = owners_of_agents(self._store, {series.agent for series in stopped}, since)
        findings = []
        for series in stopped:
            last_slots = by_environment[series.environment]
            with_others = sum(last >= last_slot[series] - _STOPPED_TOGETHER for last in last_slots) > 1
            all_stopped = not series.score and with_others and now // SLOT - max(last_slots) >= _MIN_STOP
            row = self._row_for(series, now)
            row.owners = owners.get((series.agent, series.environment), {})
            findings.append(_as_incoming(row, whole_environment=all_stopped))
        return findings

    def _row_for(self, series: Series, now: int) -> IncidentFinding:
        onset = (self._traffic.last_slot[series] + 1) * SLOT
        what = f"{series.score} scores" if series.score else "runs"
        summary = (
            f"No {what} have arrived from {series.agent} since {to_datetime(onset):%Y-%m-%d %H:%M} UTC."
            " Until then they arrived steadily."
        )
        if may_be_weekend := self._pattern(series).may_be_weekend:
            summary += " This may be a normal weekend pause: there is no earlier week to compare with."
        return IncidentFinding(
            incident_id="",
            finding_id=stable_id(*series, onset),
            agent=series.agent,
            environment=series.environment,
            subject=series.score,
            summary=summary,
            sure=not may_be_weekend,
            onset=onset,
            detected_at=now,
            joined_at=now,
            seen_at=now,
            version=1,
        )

    def _pattern(self, series: Series) -> _Pattern:
        if self._needs_loading(series):
            self._load_patterns([series])
        return self._patterns[series]

    def _needs_loading(self, series: Series) -> bool:
        pattern = self._patterns.get(series)
        return pattern is None or pattern.last_slot != self._traffic.last_slot[series]

    def _load_patterns(self, wanted: Sequence[Series]) -> int:
        """Return the number of slots that were read."""
        last_slots = {series: self._traffic.last_slot[series] for series in wanted}
        histories = self._traffic.histories(last_slots)
        for series, history in histories.items():
            last = last_slots[series]
            self._patterns[series] = _Pattern(
                last,
                threshold=stop_threshold(history, last, self._steady_slots),
                burst=sum(slot > last - _HOUR_SLOTS for slot in history) <= _MIN_STOP,
                may_be_weekend=not series.score and may_be_first_weekend(history, last),
            )
        return sum(map(len, histories.values()))


def _series_of_row(row: IncidentFinding) -> Series:
    return Series(row.environment, row.agent, row.subject)


def _as_incoming(row: IncidentFinding, *, whole_environment: bool = False) -> IncomingFinding:
    kind = Kind.NO_SCORES if row.subject else Kind.NO_TRAFFIC
    return IncomingFinding(kind=kind, row=row, agent="" if whole_environment else row.agent, standing=True)


def stop_threshold(history: Mapping[int, int], last: int, steady_slots: int) -> int | None:
    """Return how many empty slots after the slot `last` make an incident, or None if a stop is normal."""
    slots = sorted({*history, last})

    # A stop is normal if traffic also paused around this time a week ago, or on half of the earlier days.
    earlier_days = [then for days in range(1, 8) if (then := last - days * _DAY_SLOTS) > slots[0]]
    earlier_gaps = [_longest_gap(slots, then - _HOUR_SLOTS, then + _DAILY_VARIATION) for then in earlier_days]
    paused = [gap > _MAX_STEADY_GAP for gap in earlier_gaps]
    paused_a_week_ago = len(paused) == 7 and paused[-1]
    if paused_a_week_ago or (paused and 2 * sum(paused) >= len(paused)):
        return None

    # A stop is also normal if the traffic before it was not steady. If earlier days were busy at this time,
    # one steady hour is enough, so that traffic which runs only in the daytime is covered too.
    required = min(steady_slots, _HOUR_SLOTS) if len(earlier_days) >= _MIN_EARLIER_DAYS else steady_slots
    recent_gap = _longest_gap(slots, last - required, last)
    if slots[0] > last - required or recent_gap > min(_MAX_STEADY_GAP, required // 2):
        return None

    normal_gap = max([recent_gap, *(gap for gap in earlier_gaps if gap <= _MAX_STEADY_GAP)])
    period = _HOUR_SLOTS + normal_gap
    runs_per_slot = max(1, sum(count for slot, count in history.items() if slot > last - period)) / period
    return max(_MIN_STOP, _GAP_FACTOR * normal_gap, ceil(_MIN_MISSING_RUNS / runs_per_slot))


def may_be_first_weekend(history: Mapping[int, int], last: int) -> bool:
    """Return True for a stop on Friday night with under a week of history, which may not be an outage."""
    week = 7 * _DAY_SLOTS
    return last % week in _START_OF_WEEKEND and min(history, default=last) >= last - week


def _longest_gap(slots: Sequence[int], start: int, end: int) -> int:
    """Return the length of the longest sequence of empty slots that overlaps the range."""
    return max((b - a - 1 for a, b in pairwise(slots) if b > start and a < end), default=0)
