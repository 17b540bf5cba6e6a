"""A flood is one incident that stands for those of a kind which a limit held back.

Its figures are recounted from `page_decisions`. Each destination is told only of the incidents that
were held back from it, so routing applies to a flood as it does to them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from fleetlens_analytics.incidents.actions import apply_actions, read_actions
from fleetlens_analytics.incidents.claims import MOST_EXAMPLES, stable_id
from fleetlens_analytics.incidents.kinds import PROFILES
from fleetlens_analytics.incidents.limits import WINDOW
from fleetlens_core.clock import DAY
from fleetlens_core.model.incident import Impact, Incident, IncidentStatus, Resolution, Severity
from fleetlens_core.model.kinds import Kind
from fleetlens_core.store import Store

_MOST_AGENTS = 20
_MOST_TITLES = 3
_MOST_DOUBLINGS = 4
_EVERY_DESTINATION = ""


class _Figures(NamedTuple):
    incidents: int
    going_on: int
    recovered: int
    severities: list[str]
    sure: bool
    findings: int
    wasted_usd: float | None
    agent_count: int
    agents: list[str]
    environments: list[str]
    titles: list[str]
    examples: list[str]
    started_at: int
    first_held: int
    last_held: int


_HELD = "FROM page_decisions FINAL WHERE flood_id = {id:String}"
_FIGURES = f"""
    SELECT name, count(), countIf(ended_at IS NULL), countIf(resolution = 'recovered'),
        groupUniqArray(toString(severity)), max(sure), sum(findings), sum(wasted_usd), uniqExact(agent),
        arraySort(groupUniqArray({_MOST_AGENTS})(agent)), groupUniqArray(2)(environment),
        groupArraySorted({_MOST_TITLES})(title), groupArraySortedIf({MOST_EXAMPLES})(example, example != ''),
        min(started_at), min(held_at), max(held_at)
    FROM (
        SELECT id, ended_at, resolution, severity, sure, agent, environment, title, started_at,
            examples[1] AS example, JSONExtractUInt(impact, 'findings') AS findings,
            JSONExtract(impact, 'wasted_usd', 'Nullable(Float64)') AS wasted_usd
        FROM incidents FINAL WHERE resolution != 'withdrawn' AND id IN (SELECT incident_id {_HELD})
    ) AS held
    JOIN (
        SELECT incident_id AS id, arrayJoin([toString(destination), '{_EVERY_DESTINATION}']) AS name,
            max(created_at) AS held_at
        {_HELD} GROUP BY id, name
    ) AS decisions USING id
    GROUP BY name
"""


class Floods:
    """Serves one pass."""

    def __init__(self, store: Store, loaded: Iterable[Incident], resolve_after: int, now: int) -> None:
        self.incidents = {flood.id: flood for flood in loaded}
        self._store = store
        self._resolve_after = resolve_after
        self._now = now
        self._current: dict[Kind, str] = {}

    def flood_for(self, incident: Incident) -> str:
        """Return the id of the flood that is to count an incident. A new one is stored at once."""
        if incident.kind not in self._current:
            self._current[incident.kind] = self._find_or_open(incident.kind).id
        return self._current[incident.kind]

    def recount(self, flood: Incident) -> dict[str, Incident]:
        """Bring a flood up to date, and return it as each destination should hear of it."""
        counted = {name: _Figures(*rest) for name, *rest in self._store.rows(_FIGURES, {"id": flood.id})}
        whole = counted.pop(_EVERY_DESTINATION, None)
        if whole:
            _describe(flood, whole)
        else:
            flood.impact, flood.active = Impact(incidents=0), False
        if flood.ended_at is None and (end := self.earliest_end(flood)) and end <= self._now:
            flood.status, flood.ended_at = IncidentStatus.RESOLVED, self._now
            flood.resolution = _resolution(whole)
        return {name: _part(flood, figures) for name, figures in counted.items()}

    def earliest_end(self, flood: Incident) -> int | None:
        """None while any of its incidents goes on. Each return doubles the wait, so that it cannot flap."""
        patience: int = 2 ** min(flood.relapses, _MOST_DOUBLINGS)
        return None if flood.active else flood.last_seen + self._resolve_after * patience

    def _find_or_open(self, kind: Kind) -> Incident:
        cause, now = stable_id("flood", kind), self._now
        flood = Incident(
            id=stable_id(cause, 1),
            kind=kind,
            cause=cause,
            sequence=1,
            title=f"More incidents: {PROFILES[kind].happening}",
            impact=Impact(incidents=0),
            started_at=now,
            opened_at=now,
            last_seen=now,
        )
        for latest in self._store.select(
            Incident,
            "FROM incidents FINAL WHERE cause = {cause:String} ORDER BY sequence DESC LIMIT 1",
            {"cause": cause},
        ):
            apply_actions(latest, read_actions(self._store, [latest.id]).get(latest.id, ()))
            # An old flood can stay open for days. One that starts after a pause is news.
            if latest.ended_at is None and now - latest.last_seen < WINDOW:
                return self.incidents.setdefault(latest.id, latest)
            flood.sequence = flood.occurrence = latest.sequence + 1
            flood.id, flood.previous_id = stable_id(cause, flood.sequence), latest.id
            flood.relapses = latest.relapses + 1 if now - latest.last_seen < DAY else 0
        self._store.insert("incidents", [flood])
        self.incidents[flood.id] = flood
        return flood


def _resolution(whole: _Figures | None) -> Resolution:
    if whole is None:
        return Resolution.WITHDRAWN
    return Resolution.RECOVERED if whole.recovered == whole.incidents else Resolution.LAPSED


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _describe(flood: Incident, figures: _Figures) -> None:
    flood.title = f"{_counted(figures.incidents, 'more incident')}: {PROFILES[flood.kind].happening}"
    flood.summary = (
        "Too many incidents were alike to send each one, which can mean that a name holds an id."
        f" This summary counts the rest, and any that follow: so far {_counted(figures.findings, 'finding')}"
        f" from {_counted(figures.agent_count, 'agent')}."
        f" Among them: {'; '.join(figures.titles)}."
    )
    flood.severity = max([flood.severity, *map(Severity, figures.severities)], key=lambda each: each.rank)
    flood.reasons = ["The highest severity among its incidents"]
    flood.impact = Impact(
        findings=figures.findings, wasted_usd=figures.wasted_usd, incidents=figures.incidents
    )
    flood.agents = [agent for agent in figures.agents if agent]
    flood.environment = figures.environments[0] if len(figures.environments) == 1 else ""
    flood.examples, flood.sure, flood.active = figures.examples, bool(figures.sure), bool(figures.going_on)
    flood.started_at, flood.last_seen = figures.started_at, figures.last_held


def _part(flood: Incident, figures: _Figures) -> Incident:
    """Receivers route by agent, so it is named if the incidents share it."""
    part = msgspec.structs.replace(flood, severity=Severity.INFO, opened_at=figures.first_held)
    _describe(part, figures)
    part.agent = figures.agents[0] if figures.agent_count == 1 else ""
    return part
