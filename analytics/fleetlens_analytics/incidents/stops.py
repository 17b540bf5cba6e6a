"""Steady runs or scores that stop arriving."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from fleetlens_analytics.incidents.claims import Claim, stable_id
from fleetlens_analytics.incidents.steadiness import (
    SHORTEST_STOP,
    is_burst,
    may_be_first_weekend,
    telling_stop,
)
from fleetlens_analytics.incidents.traffic import SLOT, Series, Traffic
from fleetlens_core.clock import DAY, nanoseconds, to_datetime
from fleetlens_core.model.finding import FindingStatus
from fleetlens_core.model.incident import Incident, Member
from fleetlens_core.model.kinds import Kind
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store, in_chunks

_TOGETHER = 2  # slots between the last runs of agents that stopped for one reason
_MOST_STOPS = 2000
_SERIES_PER_QUERY = 100
# One look reads about this many slots of history: 50 busy series, or every series that had only one run.
_MOST_SLOTS = 100_000


class _Past(NamedTuple):
    """What a series' history says of a stop after the slot `last`."""

    last: int
    needed: int | None
    """The empty slots that make an incident, or None if no number of them does."""
    burst: bool
    weekend: bool


def _series(member: Member) -> Series:
    return Series(member.environment, member.agent, member.subject)


def _claim(member: Member, *, alone: bool = True) -> Claim:
    kind = Kind.NO_SCORES if member.subject else Kind.NO_TRAFFIC
    return Claim(kind=kind, member=member, agent=member.agent if alone else "", standing=True)


def _scores(incident: Incident) -> tuple[str, ...]:
    return "", incident.metric.removeprefix("score:")


class Stops:
    """`look`, file the claims, then `commit`.

    Only time that this process has watched counts. Its own downtime is not the fleet's silence,
    and neither is the jump of the clock at the end of a replay.
    """

    def __init__(self, settings: AlertSettings, store: Store, traffic: Traffic) -> None:
        self._steady_for = nanoseconds(settings.steady_for) // SLOT
        self._store = store
        self._traffic = traffic
        self._pasts: dict[Series, _Past] = {}
        self._stopped: dict[Series, Member] | None = None
        self._watched_since = self._looked_at = 0

    def look(self, now: int) -> list[Claim]:
        if now - self._looked_at > SLOT or self._traffic.behind:
            self._watched_since = now
        self._looked_at = now
        stopped, last_slot = self._standing(), self._traffic.last_slot
        self._pasts = {
            series: each for series, each in self._pasts.items() if each.last == last_slot.get(series)
        }
        back = [
            msgspec.structs.replace(member, status=FindingStatus.RESOLVED, seen_at=now, version=2)
            for series, member in stopped.items()
            if last_slot.get(series, 0) * SLOT >= member.onset
        ]
        return [*map(_claim, back), *self._claims(self._new_stops(now), now)]

    def commit(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.member.status is FindingStatus.ACTIVE:
                self._standing()[_series(claim.member)] = claim.member
            elif self._standing()[_series(claim.member)].finding_id == claim.member.finding_id:
                del self._standing()[_series(claim.member)]

    def read_histories(self, incidents: Iterable[Incident]) -> None:
        """Read in bulk what `hides_recovery` and `only_a_burst` would read one series at a time."""
        wanted = {series for each in incidents for series in self._of(each, _scores(each))}
        for chunk in in_chunks(filter(self._is_unread, wanted), _SERIES_PER_QUERY):
            self._read_pasts(chunk)

    def hides_recovery(self, incident: Incident, now: int) -> bool:
        """Whether steady runs or scores that would show the problem have stopped, however briefly."""
        if incident.kind in (Kind.NO_TRAFFIC, Kind.NO_SCORES):
            return False
        return any(
            series in self._standing() or (now // SLOT - last > 1 and self._past(series).needed is not None)
            for series, last in self._of(incident, _scores(incident)).items()
        )

    def only_a_burst(self, incident: Incident) -> bool:
        """Whether the agent's latest runs came all at once, and not as a flow."""
        own = self._of(incident, ("",))
        return bool(own) and all(self._past(series).burst for series in own)

    def _of(self, incident: Incident, scores: tuple[str, ...]) -> dict[Series, int]:
        return {
            series: self._traffic.last_slot[series]
            for agent in (incident.agent, *incident.agents)
            for series in self._traffic.series_of(agent)
            if series.score in scores and incident.environment in ("", series.environment)
        }

    def _new_stops(self, now: int) -> list[Series]:
        last_slot = self._traffic.last_slot
        watched_from = self._watched_since // SLOT
        quiet = {}
        for series, last in last_slot.items():
            # Scores are missed only for as long as the runs that should get them keep coming.
            until = last_slot.get(series._replace(score=""), 0) if series.score else now // SLOT
            empty = until - max(last, watched_from) - 1
            if empty >= SHORTEST_STOP and series not in self._standing() and now - last * SLOT <= DAY:
                quiet[series] = empty
        slots = 0
        for chunk in in_chunks(filter(self._is_unread, quiet), _SERIES_PER_QUERY):
            if (slots := slots + self._read_pasts(chunk)) >= _MOST_SLOTS:
                break
        return [
            series
            for series, empty in quiet.items()
            if series in self._pasts
            and (needed := self._pasts[series].needed) is not None
            and empty >= needed
        ]

    def _claims(self, stops: list[Series], now: int) -> list[Claim]:
        """When every agent of an environment falls silent, the cause is shared and so is the incident."""
        last_slot = self._traffic.last_slot
        agents: dict[str, list[int]] = defaultdict(list)
        for series, last in last_slot.items():
            if not series.score and now - last * SLOT <= DAY:
                agents[series.environment].append(last)
        claims = []
        for series in stops:
            lasts = agents[series.environment]
            together = sum(last >= last_slot[series] - _TOGETHER for last in lasts) > 1
            shared = not series.score and together and now // SLOT - max(lasts) >= SHORTEST_STOP
            claims.append(_claim(self._member(series, now), alone=not shared))
        return claims

    def _member(self, series: Series, now: int) -> Member:
        onset = (self._traffic.last_slot[series] + 1) * SLOT
        what = f"{series.score} score" if series.score else "run"
        weekend = self._past(series).weekend
        doubt = " This may be its weekend: there is no earlier week to compare with." if weekend else ""
        return Member(
            incident_id="",
            finding_id=stable_id(*series, onset),
            agent=series.agent,
            environment=series.environment,
            subject=series.score,
            summary=f"No {what} of {series.agent} has arrived since {to_datetime(onset):%Y-%m-%d %H:%M} UTC."
            f" Until then they came steadily.{doubt}",
            sure=not weekend,
            onset=onset,
            detected_at=now,
            joined_at=now,
            seen_at=now,
            version=1,
        )

    def _past(self, series: Series) -> _Past:
        if self._is_unread(series):
            self._read_pasts([series])
        return self._pasts[series]

    def _is_unread(self, series: Series) -> bool:
        return series not in self._pasts or self._pasts[series].last != self._traffic.last_slot[series]

    def _read_pasts(self, wanted: Sequence[Series]) -> int:
        """Return how many slots were read."""
        last_slots = {series: self._traffic.last_slot[series] for series in wanted}
        histories = self._traffic.histories(last_slots)
        for series, history in histories.items():
            last = last_slots[series]
            self._pasts[series] = _Past(
                last,
                needed=telling_stop(history, last, self._steady_for),
                burst=is_burst(history, last),
                weekend=not series.score and may_be_first_weekend(history, last),
            )
        return sum(map(len, histories.values()))

    def _standing(self) -> dict[Series, Member]:
        if self._stopped is None:
            incidents = self._store.rows(
                "SELECT id FROM incidents FINAL WHERE kind IN ('no_traffic', 'no_scores') AND active"
                f" ORDER BY opened_at DESC LIMIT {_MOST_STOPS}"
            )
            members = self._store.select(
                Member,
                "FROM incident_findings FINAL WHERE incident_id IN {ids:Array(String)} AND status = 'active'",
                {"ids": [each for (each,) in incidents]},
            )
            self._stopped = {_series(member): member for member in members}
        return self._stopped
